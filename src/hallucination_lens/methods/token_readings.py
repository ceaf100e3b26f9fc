"""Teacher-forcing responses for each token's character range, log-probability, entropy and hidden state."""

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm
lazy import torch

from ..datasets.items import Question
from ..datasets.prompts import PromptFormat
from ..datasets.spans import LabelledResponse, TokenReading
from ..errors import LensError
lazy from ..engine.chat import encode_chat
lazy from ..engine.cpu_linear import build_linear_overrides
lazy from ..engine.model import Model, Prompt
lazy from ..engine.scheduler import capture_states
lazy from ..engine.targets import encode_continuation


def encode_plain_question(model: Model, question: Question) -> list[int]:
    """Return a span probe's prompt: the passage and the question, in the chat template if there is one."""
    if not model.tokenizer.chat_template:
        text = PromptFormat("").prompt(question, history=False)
        return list(model.tokenizer.encode(text, split_special_tokens=True, verbose=False))
    content = "\n\n".join(part.strip() for part in (question.context, question.text) if part)
    return encode_chat(model.tokenizer, [{"role": "user", "content": content}])


def read_tokens(
    model: Model, prompts: Sequence[Prompt], responses: Sequence[str], layers: Sequence[int] = ()
) -> Iterator[tuple[int, TokenReading]]:
    """Yield each response's index and reading, in order of completion. `layers` select the states."""
    encoded = model.encode_all(prompts)
    if not all(isinstance(response, str) for response in responses):
        raise LensError("Each response must be a string, because token ranges refer to its characters.")
    response_ids = model.encode_responses(encoded, responses)
    sequences = [prompt + ids for prompt, ids in zip(encoded, response_ids, strict=True)]
    points = [model.residual_names[layer] for layer in (*layers, -1)]
    linears, row_count = build_linear_overrides(model.onednn_linears), model.settings.readout_rows
    for index, states in capture_states(model, sequences, points, whole_prompt=True):
        ids, ranges = encode_continuation(model.tokenizer, encoded[index], responses[index])
        scores = []
        for final_states, targets in zip(
            states[-len(ids) - 1 : -1, -1].split(row_count), torch.tensor(ids).split(row_count), strict=True
        ):
            with torch.inference_mode():
                log_probs = model.readout(final_states, linears=linears).float().log_softmax(dim=-1)
                chosen = log_probs.gather(1, targets[:, None].to(log_probs.device))[:, 0]
                scores.append(torch.stack([chosen, torch.special.entr(log_probs.exp_()).sum(dim=-1)]).cpu())
        token_log_probs, entropies = torch.cat(scores, dim=1).numpy()
        if not np.isfinite(entropies).all():
            raise LensError(f"{model.name} gave logits that are not finite in {model.dtype}. Try float32.")
        summed = torch.nn.functional.rms_norm(states[-len(ids) :, :-1].float(), [model.width]).sum(dim=1)
        prompt, text = model.decode(encoded[index]), responses[index]
        yield (
            index,
            TokenReading(
                prompt, text, np.array(ids), np.array(ranges), token_log_probs, entropies, summed.numpy()
            ),
        )


def read_labelled_tokens(
    model: Model, responses: Sequence[LabelledResponse], layers: Sequence[int]
) -> list[TokenReading]:
    """Return the reading of each response after its plain question, in order."""
    prompts = [encode_plain_question(model, item.question) for item in responses]
    readings = read_tokens(model, prompts, [item.response for item in responses], layers)
    by_index = dict(tqdm(readings, "responses", len(responses), leave=False, delay=5))
    return [by_index[index] for index in range(len(responses))]
