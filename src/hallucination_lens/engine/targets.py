"""Tokenizing a target or a response as the model would write it after a prompt."""

from typing import Any

import regex

from ..errors import LensError

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\u3000-\u303f\uff00-\uffef"
# A prompt that ends in whitespace, an opening bracket or quote, a joining mark or a currency prefix.
_JOINS_NEXT = regex.compile(
    rf"""(?:[\s\p{{Ps}}\p{{Pi}}{_UNSPACED}¿¡]|\S[-/_@]|[\s(]["'#@]|^["']|(?<!\d\s?)\p{{Sc}}|\b[\p{{L}}]['’])\Z"""
)
_JOINS_PREVIOUS = regex.compile(rf"[\s\p{{Pe}}\p{{Pf}}{_UNSPACED}]|[.,;:!?%](?!\w)|'s\b")
_CONTEXT_TOKEN_COUNT = 4
_UNFINISHED_NUMBER = regex.compile(r"\d[.:]\Z")


def _get_separator(tokenizer: Any, text: str, tokens: list[int], target: str) -> str:
    """Return the space that writing needs between a prompt and `target`, if any."""
    if not tokens or tokens[-1] in tokenizer.all_special_ids:
        return ""
    continues_number = _UNFINISHED_NUMBER.search(text[-2:]) and target[:1].isdigit()
    return "" if continues_number or _JOINS_NEXT.search(text[-8:]) or _JOINS_PREVIOUS.match(target) else " "


def split_at_target(tokenizer: Any, text: str, tokens: list[int], target: str) -> tuple[list[int], int]:
    """Tokenize a prompt's `text` and `target` together, with a space between them where writing needs one.

    Return the prompt's `tokens`, adjusted to end before the target's first visible token, and that token.
    """
    joined = text + _get_separator(tokenizer, text, tokens, target) + target
    target_start = len(joined) - len(target.lstrip())
    encoding = tokenizer([text, joined], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    (alone, together), offsets = encoding["input_ids"], encoding["offset_mapping"][1]
    index = next((index for index, (_, end) in enumerate(offsets) if end > target_start), None)
    if index is None:
        raise LensError(f"The target {target!r} has no visible token.")
    # A tokenizer can assign the target's first character to a leading-space token too.
    index += not tokenizer.decode(together[index]).strip() and index + 1 < len(together)
    pairs = enumerate(zip(alone, together[:index], strict=False))
    shared_count = next((at for at, (left, right) in pairs if left != right), min(len(alone), index))
    return tokens[: len(tokens) - len(alone) + shared_count] + together[shared_count:index], together[index]


def encode_continuation(
    tokenizer: Any, tokens: list[int], text: str
) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the ids of `text` after the prompt `tokens`, and each token's character range in `text`.

    The prompt's tokens stay as they are. A special token that `text` spells out is encoded as plain text.
    """
    context = tokenizer.decode(tokens[-_CONTEXT_TOKEN_COUNT:])
    continuation = _get_separator(tokenizer, context, tokens, text) + text
    options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
    # The context keeps a SentencePiece tokenizer from adding a leading space.
    for prefix in (context, "\n", ""):
        encoding = tokenizer([prefix, prefix + continuation], verbose=False, **options)
        prefix_ids, ids = encoding["input_ids"]
        if ids[: len(prefix_ids)] == prefix_ids:  # else a token spans the boundary
            break
    shift, offsets = len(prefix + continuation) - len(text), encoding["offset_mapping"][1][len(prefix_ids) :]
    return ids[len(prefix_ids) :], [(max(0, start - shift), max(0, end - shift)) for start, end in offsets]
