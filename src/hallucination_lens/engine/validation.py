"""The validation at load: the prefix tree must reproduce a plain transformers forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import LensError
from .model import Model
from .scheduler import capture_states

VALIDATION_PROMPT = (
    "The old bridge over the river was built in 1850, and it still carries the main road north."
)
VALIDATION_LENGTH = 12
VALIDATION_WINDOW = 4
# Relative error that rounding explains. A wrong mask, position or hook point gives far more.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


@contextmanager
def _shrink_window(network: Any) -> Iterator[int | None]:
    """Make the configured sliding window, if any, shorter than the validation prompts. Yield its size."""
    if window := getattr(network.config, "sliding_window", None):
        network.config.sliding_window = VALIDATION_WINDOW
    try:
        yield window
    finally:
        if window:
            network.config.sliding_window = window


def build_validation_batch(tokenizer: Any, device: torch.device) -> Tensor:
    """The second prompt branches off the first, so that its nodes' rows are not their positions."""
    tokens = tokenizer.encode(VALIDATION_PROMPT)[:VALIDATION_LENGTH]
    return torch.tensor([tokens, tokens[:2] + tokens[:1:-1]], device=device)


def compute_reference_logits(network: Any, batch: Tensor) -> Tensor:
    """Call this before TransformerLens wraps the network, so that the reference is transformers' own."""
    with _shrink_window(network), torch.inference_mode():
        return network(batch, use_cache=False).logits.float()  # type: ignore[no-any-return]


def _detect_sliding_layers(model: Model, batch: Tensor) -> set[int]:
    """Return the layers whose mask, as transformers builds it, hides the first token from the last."""
    layers = set()

    def inspect_mask(layer: int, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        masks = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dim() == 4]
        if masks and masks[0][0, 0, -1, 0] < 0:
            layers.add(layer)

    with ExitStack() as stack, torch.inference_mode():
        for layer, block in enumerate(model.patches.blocks):
            stack.enter_context(
                block.register_forward_pre_hook(partial(inspect_mask, layer), with_kwargs=True)
            )
        model.network(batch, use_cache=False)
    return layers


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean())


def _compute_relative_errors(model: Model, batch: Tensor, expected_logits: Tensor) -> dict[str, float]:
    def record_output_type(block: Any, inputs: Any, output: Any) -> None:
        model.patches.blocks_return_tuples = isinstance(output, tuple)

    points = [*model.residual_names, *model.module_names("attn"), *model.module_names("mlp")]
    with (
        _shrink_window(model.network) as window,
        model.patches.blocks[0].register_forward_hook(record_output_type),
    ):
        sliding_layers = _detect_sliding_layers(model, batch) if window else set()
        model.windows = [
            VALIDATION_WINDOW if layer in sliding_layers else None for layer in range(model.layers)
        ]
        states = dict(capture_states(model, batch.tolist(), points, whole_prompt=True))
    model.windows = [size and window for size in model.windows]
    stacked = torch.stack([states[0], states[1]]).float()
    residual, attention, mlp = stacked.split([model.layers + 1, model.layers, model.layers], dim=2)
    with torch.inference_mode():
        logits = model.readout(residual[:, :, -1]).float()
    return {
        "its logits on the prefix tree differ from those of a plain forward pass": _compute_relative_error(
            *(values - values.mean(dim=-1, keepdim=True) for values in (logits, expected_logits))
        ),
        "a block's input, attention and MLP do not add up to its output": _compute_relative_error(
            residual[:, :, :-1] + attention + mlp, residual[:, :, 1:]
        ),
    }


def validate_model(model: Model, batch: Tensor, expected_logits: Tensor) -> None:
    """Set `model.windows`. Raise `LensError` if the engine, the lenses or the ablations would be wrong."""
    prefix = f"{model.name} ({model.config.model_type}) is not supported"
    try:
        errors = _compute_relative_errors(model, batch, expected_logits)
    except (AttributeError, LookupError, LensError, RuntimeError, TypeError, ValueError) as error:
        raise LensError(f"{prefix}: it does not run on the prefix tree ({error!r}).") from error
    for description, error_size in errors.items():
        if not error_size <= TOLERANCE[model.dtype]:
            advice = "" if model.dtype == torch.float32 else " Rounding may be the cause: try float32."
            raise LensError(f"{prefix} in {model.dtype}: {description} (by {error_size:.1%}).{advice}")
