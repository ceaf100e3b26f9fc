"""Attention patterns, from plain batches: the prefix tree forms none."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..engine.cpu_linear import build_linear_overrides
from ..engine.device import get_cache_budget
from ..engine.executor import Hook, Nodes
from ..engine.model import Model
from ..engine.prefix_tree import NODE
from ..errors import LensError

MAX_PREFIX_PATTERN_BYTES = 2**28

type TokenPair = tuple[Sequence[int], Sequence[int]]
"""The tokens of a prompt, and those of its continuation."""
type PatternConsumer = Callable[[int, int, np.ndarray], None]
"""Receives a sequence's index, a layer, and a read-only pattern [head, query, key]."""


class _LastLayerReachedError(Exception):
    """Ends a forward pass whose remaining layers are not needed."""


class _SharedPrefix(DynamicCache):  # type: ignore[misc]
    """The keys, values and patterns of the tokens that start every prompt. Once frozen, it stores no more."""

    def __init__(self) -> None:
        super().__init__()
        self.patterns: dict[int, np.ndarray] = {}
        self.is_frozen = False

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        """Return the keys and the values [sequence, head, position, d] of the prefix and the batch."""
        if not self.is_frozen:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        if not self.patterns:
            return keys, values
        pairs = (self.layers[layer_idx].keys, keys), (self.layers[layer_idx].values, values)
        return tuple(torch.cat([stored.expand(len(new), -1, -1, -1), new], dim=2) for stored, new in pairs)

    def prepend_rows(self, layer: int, rows: np.ndarray) -> np.ndarray:
        """Return a sequence's read-only pattern [head, query, key], given its `rows` after the prefix."""
        pattern, (head_count, row_count, length) = rows, rows.shape
        if start := length - row_count:
            pattern = np.zeros((head_count, length, length), rows.dtype)
            pattern[:, :start, :start], pattern[:, start:] = self.patterns[layer][0], rows
        pattern.flags.writeable = False
        return pattern


def find_shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return the longest list of tokens that all of `prompts` start with."""
    columns = zip(*prompts, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]


def _list_batches(
    model: Model, lengths: Sequence[int], prefix_length: int, retained_layer_count: int
) -> Iterator[list[int]]:
    """Yield indices, longest first, in batches whose patterns fit in memory."""
    host_budget, device_budget = get_cache_budget(torch.device("cpu")), get_cache_budget(model.device)
    indices = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while indices:
        length = lengths[indices[0]]
        # A layer holds its scores, its softmax and a copy at once.
        layer_bytes = 4 * model.bridge.cfg.n_heads * length**2
        capacity = min(host_budget // (retained_layer_count + 3), device_budget // 3) // layer_bytes
        if not capacity:
            raise LensError(
                f"The attention patterns of {length:,} tokens take {layer_bytes / 1e9:.1f} GB per layer, "
                "which exceeds the memory. Declare fewer layers in attention=, add reduce_attention=, or "
                "shorten the prompt."
            )
        size = max(1, min(capacity, model.settings.batch_size // (length - prefix_length)))
        yield indices[:size]
        del indices[:size]


def _run_network(
    model: Model,
    tokens: Tensor,
    prompt_lengths: Sequence[int],
    prefix: _SharedPrefix,
    consumers: Mapping[int, Callable[[np.ndarray], None]],
    state_layers: Sequence[int],
) -> Tensor:
    """Run `tokens` [sequence, position] after `prefix`, and return states [sequence, position, layer, d].

    The consumer of each layer receives its patterns [sequence, head, query, key].
    """
    nodes = np.zeros(tokens.shape, NODE)
    nodes["position"] = prefix.get_seq_length() + np.arange(tokens.shape[1])
    nodes["ends_prompt"] = nodes["position"] == np.array(prompt_lengths)[:, None] - 1
    states: dict[int, Tensor] = {}

    def call_hook(function: Hook, activation: Tensor, hook: Any) -> Tensor:
        rows = activation.flatten(0, 1)[None]
        edited = function(rows, Nodes(nodes.ravel(), rows.device))
        return (rows if edited is None else edited.to(rows.dtype)).reshape(activation.shape)

    def capture_state(layer: int, activation: Tensor, hook: Any) -> None:
        states[layer] = activation.to("cpu", copy=True)
        if layer == last_layer:
            raise _LastLayerReachedError

    def pass_patterns(layer: int, module: Any, inputs: Any, outputs: Any) -> None:
        consumers[layer](outputs[1].cpu().float().numpy())

    def run_forward() -> None:
        with ExitStack() as stack, suppress(_LastLayerReachedError):
            for layer in consumers:
                attention = model.patches.attention_wrappers[layer].original_component
                stack.enter_context(attention.register_forward_hook(partial(pass_patterns, layer)))
            model.network.base_model(
                input_ids=tokens.to(model.device), past_key_values=prefix, use_cache=True
            )

    last_layer = max([max(consumers) + 1, *state_layers])
    hooks = [(name, partial(call_hook, hook)) for name, hook in model.hooks.items()]
    captures = [(model.residual_names[i], partial(capture_state, i)) for i in {*state_layers, last_layer}]
    point_hooks = [(model.hook_points[name], hook) for name, hook in (*hooks, *captures)]
    linears = build_linear_overrides(model.onednn_linears)
    model.patches.run_patched(run_forward, point_hooks, linears, 0, is_plain_batch=True)
    return torch.stack([states[layer] for layer in (*state_layers, last_layer)], dim=2)[:, :, :-1]


def _run_shared_prefix(
    model: Model,
    prompts: Sequence[Sequence[int]],
    attention_layers: Collection[int],
    state_layers: Sequence[int],
) -> _SharedPrefix:
    """Run the tokens that all of `prompts` start with, up to `MAX_PREFIX_PATTERN_BYTES` of patterns."""
    max_length = math.isqrt(
        MAX_PREFIX_PATTERN_BYTES // (4 * model.bridge.cfg.n_heads * len(attention_layers))
    )
    # A prompt's last token stays in its batch, because hooks and the returned states depend on it.
    tokens = find_shared_prefix([prompt[:-1][:max_length] for prompt in prompts])
    prefix = _SharedPrefix()
    if tokens and len(prompts) > 1:
        consumers = {layer: partial(prefix.patterns.__setitem__, layer) for layer in attention_layers}
        _run_network(model, torch.tensor([tokens]), [len(prompts[0])], prefix, consumers, state_layers)
    prefix.is_frozen = True
    return prefix


def stream_attention(
    model: Model,
    pairs: Sequence[TokenPair],
    attention_layers: Collection[int],
    consume: PatternConsumer,
    state_layers: Sequence[int] = (),
    retained_layer_count: int = 0,
) -> Iterator[tuple[int, Tensor]]:
    """Pass each sequence's patterns to `consume`, one layer at a time, under the model's hooks.

    Yields each index with its residual states [token, state layer, d], from the prompt's last token on.
    `retained_layer_count` is the number of whole patterns per sequence that `consume` keeps until then.
    """
    lengths = [len(prompt) + len(continuation) for prompt, continuation in pairs]
    prefix = _run_shared_prefix(model, [prompt for prompt, _ in pairs], attention_layers, state_layers)
    start = prefix.get_seq_length()

    def consume_batch(indices: list[int], layer: int, patterns: np.ndarray) -> None:
        for index, rows in zip(indices, patterns, strict=True):
            consume(
                index, layer, prefix.prepend_rows(layer, rows[:, : lengths[index] - start, : lengths[index]])
            )

    for indices in _list_batches(model, lengths, start, retained_layer_count):
        # Padding is on the right, where causal attention hides it without a mask.
        sequences = [torch.tensor([*pairs[index][0][start:], *pairs[index][1]]) for index in indices]
        tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        prompt_lengths = [len(pairs[index][0]) for index in indices]
        consumers = {layer: partial(consume_batch, indices, layer) for layer in attention_layers}
        states = _run_network(model, tokens, prompt_lengths, prefix, consumers, state_layers)
        for index, prompt_length, rows in zip(indices, prompt_lengths, states, strict=True):
            yield index, rows[prompt_length - 1 - start : lengths[index] - start]
