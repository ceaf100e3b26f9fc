"""Reading a token's probability off the residual stream, layer by layer (Jiang et al., Section 3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ..engine.cpu_linear import build_linear_overrides
from ..engine.executor import Hooks
from ..engine.logits import compute_log_normalizers, compute_ranks, compute_top_k
from ..engine.model import Model, Prompt
from ..engine.patches import Forwards
from ..engine.scheduler import capture_states
from ..errors import LensError
from .tuned_lens import TunedLens

PROMPTS_PER_READOUT = 64
type View = TunedLens | Literal["logit", "half steps"]


@dataclass(frozen=True)
class Curves:
    """Lens curves, as arrays [prompt, point]. The last point is the model's own output.

    Attributes:
        log_probability: The target token's log-probability.
        rank: Its rank, where 1 is the top.
        top_token: The id of the token with rank 1.
    """

    log_probability: np.ndarray
    rank: np.ndarray
    top_token: np.ndarray

    @property
    def probability(self) -> np.ndarray:
        return np.asarray(np.exp(self.log_probability))


@torch.inference_mode()
def compute_target_curves(
    model: Model, states: Tensor, prompts: list[int], targets: list[int], linears: Forwards
) -> np.ndarray:
    """States [prompt, point, d] -> [3, target, point]: each target's log-probability, rank and top token."""
    states, row_count = states.to(model.device), model.settings.readout_rows
    points = torch.arange(states.shape[1], device=states.device)
    rows = (points.new_tensor(prompts)[:, None] * len(points) + points).flatten()
    tokens = points.new_tensor(targets).repeat_interleave(len(points))
    results = torch.empty(3, len(rows), device=states.device)
    for block_index, block in enumerate(states.flatten(0, 1).split(row_count)):
        logits = model.readout(block, linears=linears)
        members = (rows // row_count == block_index).nonzero()[:, 0]
        block_rows = rows[members] % row_count
        target_logits = logits[block_rows, tokens[members]].float()
        maxima, top = (values[:, 0] for values in compute_top_k(logits, 1))
        results[1, members] = compute_ranks(logits, block_rows, target_logits)
        results[2, members] = top[block_rows].float()
        results[0, members] = target_logits - compute_log_normalizers(logits, maxima)[block_rows]
    return results.view(3, len(targets), -1).cpu().numpy()


def _select_points(model: Model, states: Tensor, view: View) -> Tensor:
    """Captured states [prompt, capture point, d] -> the states that `view` reads, [prompt, point, d]."""
    residual = states[:, : model.layers + 1]
    if isinstance(view, TunedLens):
        return view.translate(residual)
    if view == "logit":
        return residual
    points = residual.repeat_interleave(2, dim=1)[:, :-1]
    points[:, 1::2] += states[:, model.layers + 1 :]
    return points


def compute_lens_curves(
    model: Model,
    prompts: Sequence[Prompt],
    targets: Sequence[str | int],
    views: Sequence[View],
    hooks: Hooks | None = None,
) -> list[Curves]:
    """`lens_curves` under several lenses, from one pass."""
    model = model.get_snapshot()
    encoded = model.encode_all(prompts)
    if isinstance(targets, str) or len(targets) != len(encoded):
        raise LensError(f"Expected a list with one target for each of the {len(encoded)} prompts.")
    for view in views:
        if isinstance(view, TunedLens):
            view.check_model(model)
    resolved = [model.resolve_target(prompt, target) for prompt, target in zip(prompts, targets, strict=True)]
    encoded, tokens = model.encode_all([inputs for inputs, _ in resolved]), [token for _, token in resolved]
    views = [view.to(model.device) if isinstance(view, TunedLens) else view for view in views]
    linears = build_linear_overrides(model.onednn_linears)
    indices_by_prompt: dict[tuple[int, ...], list[int]] = {}
    for index, prompt_tokens in enumerate(encoded):
        indices_by_prompt.setdefault(tuple(prompt_tokens), []).append(index)
    distinct = list(indices_by_prompt)

    lengths = [model.layers * (2 if view == "half steps" else 1) + 1 for view in views]
    results = [np.empty((3, len(encoded), length), dtype=np.float32) for length in lengths]
    capture_points = model.residual_names + (model.module_names("attn") if "half steps" in views else [])
    finished = capture_states(model, distinct, capture_points, hooks)
    for batch in batched(finished, PROMPTS_PER_READOUT, strict=False):
        states = torch.cat([states for _, states in batch]).to(model.device)
        members = [
            (row, index)
            for row, (prompt, _) in enumerate(batch)
            for index in indices_by_prompt[distinct[prompt]]
        ]
        rows, indices = map(list, zip(*members, strict=True))
        for view, values in zip(views, results, strict=True):
            points = _select_points(model, states, view)
            values[:, indices] = compute_target_curves(
                model, points, rows, [tokens[i] for i in indices], linears
            )
    return [Curves(values[0], values[1].astype(np.int64), values[2].astype(np.int64)) for values in results]


def lens_curves(
    model: Model,
    prompts: Sequence[Prompt],
    targets: Sequence[str | int],
    *,
    lens: TunedLens | None = None,
    half_steps: bool = False,
    hooks: Hooks | None = None,
) -> Curves:
    """Track one target per prompt, at the prompt's last position: softmax(W_U · FinalNorm(x_l)).

    Args:
        model: A loaded model.
        prompts: Texts or lists of token ids. A repeated prompt runs once.
        targets: For each prompt, a token id, or text: then the first token that the model would write.
        lens: A tuned lens to apply before the readout. The default is the logit lens.
        half_steps: Whether to add the points x_l + attention_l, for 2L + 1 in all.
        hooks: Functions of (activation, nodes), by hook point.

    Returns:
        Arrays [prompt, L + 1]: each block's input, then the output.

    Raises:
        LensError: For an empty or over-long prompt, an invalid target, or another model's lens.
    """
    if lens is not None and half_steps:
        raise LensError("A tuned lens has no map for the states between attention and MLP (half_steps).")
    view: View = lens or ("half steps" if half_steps else "logit")
    return compute_lens_curves(model, prompts, targets, [view], hooks)[0]
