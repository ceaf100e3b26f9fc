"""Runs the prefix tree's pending nodes through the model, and keeps the states at chosen hook points."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import LensError
from .batch import NodeBatch, SlotBuffer
from .cpu_linear import build_linear_overrides
from .device import copy_to_device, get_cache_budget, select_attention_backends
from .model import Model
from .prefix_tree import PrefixTree


@dataclass(frozen=True)
class Nodes:
    """The nodes whose activations a hook receives."""

    records: np.ndarray
    device: torch.device

    @property
    def position(self) -> Tensor:
        """[node]: each node's position in its own sequence."""
        return copy_to_device(self.records["position"].copy(), self.device)

    @property
    def ends_prompt(self) -> Tensor:
        """[node]: whether it is the last token of a prompt."""
        return copy_to_device(self.records["ends_prompt"].copy(), self.device)


type Hook = Callable[[Tensor, Nodes], Tensor | None]
"""Receives an activation [1, node, ...], and edits it in place or returns a new one."""
type Hooks = Mapping[str, Hook]


def _capture_activation(captured: dict[str, Tensor], name: str, activation: Tensor, nodes: Nodes) -> None:
    captured[name] = activation[0].clone()  # a later hook may edit the same tensor in place


def _call_with_mask(attention: Any, mask: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    return type(attention).forward(attention, *args, **kwargs | {"attention_mask": mask})


class Executor:
    """A prefix tree with its key/value cache. Each level of `backoff` halves the batch and the cache."""

    def __init__(
        self, model: Model, capture_points: Sequence[str], hooks: Hooks | None = None, backoff: int = 0
    ) -> None:
        self.model, self.capture_points, self.tree = model, list(capture_points), PrefixTree()
        self.hooks: list[tuple[str, Hook]] = [*model.hooks.items(), *(hooks or {}).items()]
        for name, _ in self.hooks:
            if name not in model.hook_points or not name.startswith("blocks."):
                raise LensError(
                    f"{name!r} is no hook point of a block. Try one like 'blocks.0.hook_mlp_out'."
                )
        values_per_node = 2 * model.layers * model.key_width + len(self.capture_points) * model.width
        self.max_cached_nodes = get_cache_budget(model.device) // (values_per_node * model.dtype.itemsize)
        self.max_cached_nodes >>= backoff
        self.batch_size = max(1, model.settings.batch_size >> backoff)
        self.readout_rows = max(1, model.settings.readout_rows >> backoff)
        self.linears = build_linear_overrides(model.onednn_linears)
        self._cache = [(SlotBuffer(), SlotBuffer()) for _ in range(model.layers)]
        self._states = SlotBuffer()

    def get_states(self, nodes: np.ndarray, points: int | slice = slice(None)) -> Tensor:
        """Return the captured states [node, point, d] of nodes that have run."""
        return self._states.rows[:, points].index_select(0, copy_to_device(nodes, self.model.device))

    def run_batch(self, hooks: Hooks | None = None, first_layer: int = 0) -> None:
        """Run the next batch of pending nodes. With `first_layer`, a hook must supply that block's input."""
        if not self.tree.pending:
            return
        batch = NodeBatch(self.model, self.tree, self.tree.pop_pending(self.batch_size), self._cache)
        captured: dict[str, Tensor] = {}
        captures = [(name, partial(_capture_activation, captured, name)) for name in self.capture_points]
        self._run_forward(batch, [*self.hooks, *(hooks or {}).items(), *captures], first_layer)
        with torch.inference_mode():
            states = torch.stack(
                [captured[name].to(self.model.device) for name in self.capture_points], dim=1
            )
            self._states.write_rows(batch.slots, states, batch.capacity)

    def _run_forward(self, batch: NodeBatch, hooks: list[tuple[str, Hook]], first_layer: int) -> None:
        model, called_names = self.model, set()

        def wrap_hook(name: str, function: Hook) -> Callable[..., Tensor]:
            def call_hook(activation: Tensor, hook: Any) -> Tensor:
                if activation.shape[:2] != batch.rows.shape or name.endswith(("pattern", "scores")):
                    return activation
                called_names.add(name)
                rows = activation.flatten(0, 1)
                edited = function(rows[None, : batch.size], Nodes(batch.nodes, rows.device))
                if edited is not None:
                    rows = torch.cat([edited[0].to(rows.dtype), rows[batch.size :]])
                return rows.view(activation.shape)

            return call_hook

        forwards: dict[Any, Callable[..., Any]] = dict(self.linears)
        for wrapper, window in zip(model.patches.attention_wrappers, model.windows, strict=True):
            if window and not model.patches.has_fused_attention:
                attention = wrapper.original_component
                forwards[attention] = partial(_call_with_mask, attention, batch.get_eager_mask(window))
        run_network = partial(
            model.network.base_model,
            input_ids=batch.tokens,
            position_ids=batch.positions,
            attention_mask=batch.get_eager_mask(),
            past_key_values=batch,
            use_cache=True,
            output_attentions=False,
            **({"node_batch": batch} if model.patches.has_fused_attention else {}),
        )
        point_hooks = [(model.hook_points[name], wrap_hook(name, function)) for name, function in hooks]
        with select_attention_backends(model.device):
            model.patches.run_patched(run_network, point_hooks, forwards, first_layer)
        if not first_layer and (silent := [name for name, _ in hooks if name not in called_names]):
            raise LensError(
                f"The hook point {silent[0]} gives no activation per token on the prefix tree. "
                "Use it on model.bridge, with plain batches."
            )


def check_backoff(model: Model, backoff: int, error: torch.OutOfMemoryError) -> None:
    """After an out-of-memory error, raise `LensError` if the batch cannot shrink any further."""
    if model.settings.batch_size >> backoff <= 1:
        raise LensError(
            f"{model.device} is out of memory for {model.name}, even with one prompt at a time. Use shorter "
            'prompts or fewer samples, a half-precision dtype, or device_map="auto".'
        ) from error
