"""A causal language model behind a TransformerLens bridge, and its one readout."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import LensError
from .chat import find_end_of_turn_token
from .cpu_linear import list_onednn_linears, select_product_dtype
from .device import get_device_settings
from .fingerprint import compute_content_digest
from .patches import ForwardPatches, Forwards
from .targets import encode_continuation, split_at_target

Prompt = str | Sequence[int]
Bounds = tuple[Tensor, Tensor]


class Model:
    """A loaded model, from `load_model`.

    Attributes:
        bridge: The `TransformerBridge`, on which ordinary TransformerLens code runs with plain batches.
        name: The hub name or directory, or a label for a network in memory.
        layers: The number of blocks, L.
    """

    def __init__(self, bridge: Any, tokenizer: Any, name: str, revision: str, config: Any) -> None:
        self.bridge = bridge
        self.tokenizer = tokenizer
        self.name = name
        self.get_revision: Callable[[], str] = lambda: revision
        self.loaded_digest = ""  # of the content, for a model that is loaded by name
        self.network = bridge.original_model
        self.config = config  # without the keys that the architecture ignores
        self.hook_points = bridge.hook_dict
        self.layers: int = bridge.cfg.n_layers
        self.width: int = bridge.cfg.d_model
        self.vocabulary_size: int = config.vocab_size
        self.dtype: torch.dtype = self.network.dtype
        self.device: torch.device = self.network.device
        self.context_length: int = bridge.cfg.n_ctx
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length, one long prompt would change the rotation of all others in its batch.
            self.context_length = rope["original_max_position_embeddings"]
        self.patches = ForwardPatches(
            bridge, has_softcap=bool(getattr(config, "attn_logit_softcapping", None))
        )
        self.onednn_linears = list_onednn_linears(self.network)
        self.settings = get_device_settings(self.device)
        self.key_width: int = bridge.cfg.d_head * (bridge.cfg.n_key_value_heads or bridge.cfg.n_heads)
        self.windows: list[int | None] = [None] * self.layers  # of sliding attention; set by the validation
        ends = self.network.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.end_tokens = {tokenizer.eos_token_id, find_end_of_turn_token(tokenizer), *ends} - {None}
        self.hooks: Mapping[str, Callable[..., Any]] = {}
        self.decode_token_name = cache(lambda token: str(tokenizer.decode([token])))
        self.decode_token = cache(lambda token: str(tokenizer.decode([token], skip_special_tokens=True)))

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.layers} layers, {self.dtype}, {self.device})"

    @property
    def revision(self) -> str:
        """The hub commit, or a digest of the directory's files or of the network in memory."""
        return self.get_revision()

    def compute_revision(self) -> str:
        """Return `revision`, or a digest if the weights or the tokenizer were edited after loading."""
        with self.patches.lock:
            digest = compute_content_digest(self.network, self.tokenizer)
        return self.revision if digest == self.loaded_digest else digest

    def get_snapshot(self) -> Model:
        """Return the model to use for one call. It does not check a user's network for changes again."""
        return self

    def with_hooks(self, hooks: Mapping[str, Callable[..., Any]]) -> Model:
        """Keep hooks active in all generation, lenses and ablations.

        Args:
            hooks: Functions of (activation, nodes), by hook point.

        Returns:
            A model that shares these weights.
        """
        hooked = copy(self)
        hooked.hooks = hooks
        return hooked

    @property
    def residual_names(self) -> list[str]:
        """Hook names of the L + 1 residual states: each block's input, then the last block's output."""
        inputs = [f"blocks.{layer}.hook_in" for layer in range(self.layers)]
        return [*inputs, f"blocks.{self.layers - 1}.hook_out"]

    def module_names(self, module: str) -> list[str]:
        """List the hook points of what a module adds to the residual stream.

        Args:
            module: "attn" or "mlp".

        Returns:
            One name for each layer.
        """
        return [f"blocks.{layer}.hook_{module}_out" for layer in range(self.layers)]

    def encode(self, prompt: Prompt) -> list[int]:
        """Tokenize a prompt with the special tokens that the model's own tokenizer adds, and one BOS at most.

        Args:
            prompt: Text, or token ids, which pass through.

        Returns:
            The token ids.
        """
        if not isinstance(prompt, str):
            return list(map(int, prompt))
        return self._encode_texts([prompt])[prompt]

    def _encode_texts(self, texts: Iterable[str]) -> dict[str, list[int]]:
        # A chat template may have written the BOS token already.
        bos_token, groups, encoded = self.tokenizer.bos_token, defaultdict(list), dict[str, list[int]]()
        for text in texts:
            groups[bool(bos_token) and text.startswith(bos_token)].append(text)
        for has_bos, group in groups.items():
            batch = self.tokenizer(
                group, add_special_tokens=not has_bos, return_attention_mask=False, verbose=False
            )
            encoded |= zip(group, batch["input_ids"], strict=True)
        return encoded

    def decode(self, tokens: Sequence[int]) -> str:
        """Turn token ids into text.

        Args:
            tokens: The ids.

        Returns:
            The text, without special tokens.
        """
        # `decode` would spend most of its time on finding the type of each id.
        return str(self.tokenizer._decode(list(map(int, tokens)), skip_special_tokens=True))

    def get_prompt_error(self, tokens: Sequence[int], new_tokens: int = 0) -> str | None:
        """Return why `tokens` cannot run with `new_tokens` more, or None if they can."""
        if not tokens:
            return "is empty"
        if len(tokens) + new_tokens > self.context_length:
            return (
                f"has {len(tokens)} tokens and needs room for {new_tokens} more, "
                f"but the model reads at most {self.context_length}"
            )
        if min(tokens) < 0 or max(tokens) >= self.vocabulary_size:
            return f"has a token id outside the model's vocabulary of {self.vocabulary_size}"
        return None

    def encode_all(self, prompts: Sequence[Prompt], new_tokens: int = 0) -> list[list[int]]:
        """Encode prompts, and refuse any that cannot run whole."""
        if isinstance(prompts, str):
            raise LensError("Expected a list of prompts, but got one string. Write [prompt].")
        by_text = self._encode_texts(prompt for prompt in prompts if isinstance(prompt, str))
        encoded = [by_text[prompt] if isinstance(prompt, str) else self.encode(prompt) for prompt in prompts]
        for index, tokens in enumerate(encoded):
            if reason := self.get_prompt_error(tokens, new_tokens):
                raise LensError(f"Prompt {index} {reason}.")
        return encoded

    def encode_responses(self, prompts: Sequence[list[int]], responses: Sequence[Prompt]) -> list[list[int]]:
        """Encode each response as the continuation of its prompt, and refuse any that cannot run whole."""
        if isinstance(responses, str) or len(responses) != len(prompts):
            raise LensError(
                f"responses must be a list with one response for each of the {len(prompts)} prompts."
            )
        encoded = []
        for index, (prompt, response) in enumerate(zip(prompts, responses, strict=True)):
            if isinstance(response, str):
                response = (
                    encode_continuation(self.tokenizer, prompt, response)[0] if response.strip() else []
                )
            encoded.append(tokens := self.encode(response))
            if reason := self.get_prompt_error(tokens):
                raise LensError(f"Response {index} {reason}.")
            if reason := self.get_prompt_error(prompt, len(tokens)):
                raise LensError(f"Prompt {index} {reason}.")
        return encoded

    def resolve_target(self, prompt: Prompt, target: str | int) -> tuple[list[int], int]:
        """Find the token that the model would write for a target after a prompt.

        Args:
            prompt: Text or token ids.
            target: Text, of which the first visible token is taken, or a token id.

        Returns:
            The input tokens and the target token. For text, a prompt's trailing space can merge into the
            target token, and a separate space token before it joins the input.

        Raises:
            LensError: If the target has no visible token, or is outside the vocabulary.
        """
        tokens = self.encode(prompt)
        if isinstance(target, str):
            text = prompt if isinstance(prompt, str) else self.tokenizer.decode(tokens)
            return split_at_target(self.tokenizer, text, tokens, target)
        if reason := self.get_prompt_error([target]):
            raise LensError(f"The target {target} {reason}.")
        return tokens, int(target)

    def target_token(self, prompt: Prompt, target: str | int) -> int:
        """Find the token that `lens_curves` tracks.

        Args:
            prompt: Text or token ids.
            target: Text or a token id.

        Returns:
            The target token of `resolve_target`, which also raises the same errors.
        """
        return self.resolve_target(prompt, target)[1]

    def normalise(self, states: Tensor) -> Tensor:
        """Apply the final norm, with each state's own statistics.

        Args:
            states: Residual states [..., d].

        Returns:
            The input of the output layer [..., d].
        """
        return self.bridge.ln_final(states.to(self.device, self.dtype)).to(self.device)  # type: ignore[no-any-return]

    def readout(
        self,
        states: Tensor,
        clip: Bounds | None = None,
        tokens: Tensor | None = None,
        linears: Forwards | None = None,
    ) -> Tensor:
        """Apply the final norm, the unembedding and any soft cap.

        Args:
            states: Residual states [..., d].
            clip: Lower and upper bounds for the input of the unembedding. The default is none.
            tokens: The ids of a part of the vocabulary. The default is all.
            linears: Replacements for linear layers' `forward`, which the engine passes.

        Returns:
            Logits [..., token] in the model's dtype.
        """
        features = self.normalise(states)
        if clip is not None:
            features = features.clamp(*clip).to(self.dtype)
        head = self.bridge.unembed.original_component
        if tokens is None:
            logits = (linears or {}).get(head, head)(features)
        else:
            features, tokens = features.to(head.weight.device), tokens.to(head.weight.device)
            dtype = select_product_dtype(features.dtype, features.device)
            operands = (operand.to(dtype) for operand in (features, head.weight[tokens], head.bias[tokens]))
            logits = torch.nn.functional.linear(*operands).to(features.dtype)
        capped: Tensor = self.bridge.adapter.apply_output_logits_transform(logits)
        return capped.to(self.device)
