"""The sequences being decoded, held in arrays, and the step that gives each its next token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import LensError
from ..generation import Sampling
from .device import copy_to_device
from .executor import Executor
from .logits import compute_log_normalizers, compute_top_k, sample_columns
from .model import Bounds
from .prefix_tree import append_zeros
from .reasoning import is_trace_opened_by
from .stopping import MAY_STOP, VISIBLE, StopRule

type Clip = Bounds | Callable[[Tensor], Bounds]
"""Bounds for the input of the output layer, or a function of the prompt's final states that returns them."""


@dataclass(frozen=True, eq=False)
class SequenceSpec:
    """One of the sequences that continue every prompt."""

    sampling: Sampling
    is_greedy: bool = True
    clip: Clip | None = None


@dataclass(eq=False, slots=True)
class Completion:
    """A finished sequence. Equal sequences of one prompt and one `SequenceSpec` share an instance."""

    sampling: Sampling
    tokens: list[int]
    stop_tokens: list[int]
    """The tokens that ended it, which are not among `tokens`. Empty if it was truncated or supplied."""
    scores: np.ndarray
    """[token, 3]: the log-probability, the energy, and the top log-probability after filtering."""
    state_table: Tensor
    state_rows: np.ndarray
    """The row of `state_table` for each token. Completions share the table."""
    last_states: np.ndarray
    """[capture point, d]: the last token's states in float32."""
    is_trace_open: bool
    """Whether the prompt opened a reasoning trace, which `tokens` continue."""

    @property
    def states(self) -> Tensor:
        """[token, capture point, d], on the CPU."""
        return self.state_table[torch.from_numpy(self.state_rows)]


class Draws(NamedTuple):
    """Tokens that are being chosen on the device, for one step of each of `sequences`."""

    sequences: np.ndarray
    steps: np.ndarray
    results: Tensor
    """[draw, 4]: the token, then its three scores."""


def _stack_bounds(clips: Sequence[Bounds | None], states: Tensor) -> Bounds:
    infinity = torch.full_like(states[0], torch.inf, dtype=torch.float32)
    lows, highs = zip(*(clip or (-infinity, infinity) for clip in clips), strict=True)
    return torch.stack(lows), torch.stack(highs)


class SequenceTable:
    """One row for each sequence. Row r follows `specs[r % len(specs)]`; a prompt owns consecutive rows."""

    def __init__(self, executor: Executor, specs: Sequence[SequenceSpec], step_count: int) -> None:
        self.executor, self.model, self.tree, self.specs = executor, executor.model, executor.tree, specs
        self.samplings = list(dict.fromkeys(spec.sampling for spec in specs))
        self.stop_rules = [StopRule(self.model, sampling) for sampling in self.samplings]
        self._first_spec_indices = [specs.index(spec) for spec in specs]
        clip_ids = [id(spec.clip) for spec in specs]
        dtype = [
            *((name, np.int64) for name in ("sampling_index", "clip_index", "max_length")),
            *((name, np.int64) for name in ("node", "length", "stop_length")),
            *((name, bool) for name in ("is_greedy", "is_active", "is_supplied", "is_trace_open")),
            ("flags", np.uint8),  # of `stopping`, over the tokens so far
        ]
        step_dtype = [
            ("tokens", np.int64, (step_count,)),
            ("path", np.int64, (step_count + 1,)),  # the prompt's last node, then each token's
            ("uniforms", np.float64, (step_count,)),
            ("scores", np.float64, (step_count, 3)),
        ]
        self._initial_rows = np.zeros(len(specs), np.dtype(dtype, align=True))
        self._initial_rows["sampling_index"] = [self.samplings.index(spec.sampling) for spec in specs]
        self._initial_rows["clip_index"] = [clip_ids.index(clip_id) for clip_id in clip_ids]
        self._initial_rows["max_length"] = [spec.sampling.max_new_tokens for spec in specs]
        self._initial_rows["is_greedy"] = [spec.is_greedy for spec in specs]
        self._initial_rows["is_active"] = True
        self.rows = self._initial_rows[:0]
        self.step_values = np.zeros(0, step_dtype)
        """Each row's values by step. They are kept apart, since every pass scans `rows`."""
        self._prompt_paths: dict[int, np.ndarray] = {}
        self._prompt_bounds: dict[int, dict[int, Bounds]] = {}

    def start_sequences(
        self,
        slot: int,
        prompt_path: np.ndarray,
        uniforms: np.ndarray | None,
        response_path: np.ndarray | None,
    ) -> None:
        """Fill the rows of prompt `slot`. Greedy sequences follow `response_path`, if there is one."""
        count = len(self.specs)
        if (slot + 1) * count > len(self.rows):
            added_count = count * (slot // 2 + 1)
            self.rows, self.step_values = (
                append_zeros(self.rows, added_count),
                append_zeros(self.step_values, added_count),
            )
        span = slice(slot * count, (slot + 1) * count)
        rows, values = self.rows[span], self.step_values[span]
        rows.view(np.uint8)[:] = self._initial_rows.view(np.uint8)
        rows["node"] = values["path"][:, 0] = prompt_path[-1]
        tokens = self.tree.nodes["token"]
        rows["is_trace_open"] = is_trace_opened_by(self.model, tokens[prompt_path].tolist())
        self._prompt_paths[slot], self._prompt_bounds[slot] = prompt_path, {}
        if uniforms is not None:
            values["uniforms"][:, : uniforms.shape[1]] = uniforms
        if response_path is not None:
            greedy, length = rows["is_greedy"], len(response_path)
            values["tokens"][greedy, :length] = tokens[response_path]
            values["path"][greedy, 1 : length + 1], rows["node"][greedy] = response_path, response_path[-1]
            rows["max_length"][greedy], rows["is_supplied"] = length, greedy

    def count_future_nodes(self) -> int:
        """Estimate the nodes still to come: each distinct active branch, continued to its `max_length`."""
        active = np.flatnonzero(self.rows["is_active"] & ~self.rows["is_supplied"])
        branches = active[np.unique(self.rows["node"][active], return_index=True)[1]]
        return int((self.rows["max_length"][branches] - self.rows["length"][branches]).sum())

    def _get_bounds(self, sequence: int) -> Bounds | None:
        slot, index = sequence // len(self.specs), int(self.rows["clip_index"][sequence])
        if not callable(clip := self.specs[index].clip):
            return clip
        if index not in self._prompt_bounds[slot]:
            self._prompt_bounds[slot][index] = clip(self.executor.get_states(self._prompt_paths[slot], -1))
        return self._prompt_bounds[slot][index]

    def start_draws(self) -> Draws | None:
        """Queue the readout for every sequence whose last node has run, without waiting for the device."""
        rows = self.rows
        ready = np.flatnonzero(rows["is_active"] & self.tree.nodes["has_run"][rows["node"]])
        is_truncated = rows["length"][ready] == rows["max_length"][ready]
        rows["is_active"][ready[is_truncated]] = False
        if not len(ready := ready[~is_truncated]):
            return None
        counts = np.where(rows["is_supplied"][ready], rows["max_length"][ready], 1)
        sequences = ready.repeat(counts)
        steps = np.arange(len(sequences)) + (rows["length"][ready] + counts - counts.cumsum()).repeat(counts)
        # Sequences of one prompt that are at the same node, with the same clipping, share a row of logits.
        nodes = self.step_values["path"][sequences, steps]
        keys = nodes * len(rows) + sequences - sequences % len(self.specs) + rows["clip_index"][sequences]
        order = keys.argsort(kind="stable")
        sequences, steps, nodes = sequences[order], steps[order], nodes[order]
        starts = np.append(np.flatnonzero(np.diff(keys[order], prepend=-1)), len(keys))
        results = []
        for first in range(0, len(starts) - 1, self.executor.readout_rows):
            bounds = starts[first : first + self.executor.readout_rows + 1]
            states, clip = self.executor.get_states(nodes[bounds[:-1]], -1), None
            if any(spec.clip is not None for spec in self.specs):
                clip = _stack_bounds(list(map(self._get_bounds, sequences[bounds[:-1]].tolist())), states)
            logits = self.model.readout(states, clip, linears=self.executor.linears)
            span, logit_rows = slice(bounds[0], bounds[-1]), np.arange(len(logits)).repeat(np.diff(bounds))
            results.append(self._choose_tokens(logits, logit_rows, sequences[span], steps[span]))
        return Draws(sequences, steps, torch.cat(results))

    def _choose_tokens(
        self, logits: Tensor, logit_rows: np.ndarray, sequences: np.ndarray, steps: np.ndarray
    ) -> Tensor:
        table, device, vocabulary_size = self.rows, logits.device, logits.shape[-1]
        sampling_indices = np.where(table["is_greedy"][sequences], -1, table["sampling_index"][sequences])
        samplings = {
            index: self.samplings[index] for index in np.unique(sampling_indices).tolist() if index >= 0
        }
        k = max((sampling.top_k or vocabulary_size for sampling in samplings.values()), default=1)
        top_logits, top_tokens = compute_top_k(logits, min(k, vocabulary_size))
        supplied = np.where(table["is_supplied"][sequences], self.step_values["tokens"][sequences, steps], -1)
        rows, supplied_tokens = copy_to_device(np.stack([logit_rows, supplied]), device)
        normalizers = compute_log_normalizers(logits, top_logits[:, 0])[rows]
        columns, top_log_probs = torch.zeros_like(rows), top_logits[rows, 0] - normalizers
        uniforms = self.step_values["uniforms"][sequences, steps].astype(
            np.float32 if logits.is_mps else np.float64
        )
        for index, sampling in samplings.items():
            members = np.flatnonzero(sampling_indices == index)
            draws, values = copy_to_device(members, device), copy_to_device(uniforms[members], device)
            columns[draws], filtered = sample_columns(top_logits, sampling, rows[draws], values)
            top_log_probs[draws] = filtered.float()
        tokens = supplied_tokens.where(supplied_tokens >= 0, top_tokens[rows, columns])
        log_probs = logits[rows, tokens].float() - normalizers
        return torch.stack([tokens.float(), log_probs, -normalizers, top_log_probs], dim=1)

    def finish_draws(self, draws: Draws) -> None:
        """Fetch the chosen tokens in one transfer, then stop each sequence or extend it by one node."""
        rows, (sequences, steps, _), results = self.rows, draws, draws.results.cpu().numpy()
        if not np.isfinite(results[:, 2]).all():
            raise LensError(
                f"{self.model.name} gave logits that are not finite in {self.model.dtype}. Try float32."
            )
        self.step_values["tokens"][sequences, steps], self.step_values["scores"][sequences, steps] = (
            results[:, 0],
            results[:, 1:],
        )
        supplied = sequences[rows["is_supplied"][sequences]]
        rows["length"][supplied], rows["is_active"][supplied] = rows["max_length"][supplied], False
        for index, rule in enumerate(self.stop_rules):
            self._apply_stop_rule(
                rule, sequences[rows["is_active"][sequences] & (rows["sampling_index"][sequences] == index)]
            )
        sequences = sequences[rows["is_active"][sequences]]
        rows["length"][sequences] += 1
        if len(self.executor.capture_points) == 1:  # no state is requested, so the last token need not run
            rows["is_active"][sequences] = rows["length"][sequences] < rows["max_length"][sequences]
            sequences = sequences[rows["is_active"][sequences]]
        lengths = rows["length"][sequences]
        children = self.tree.add_children(
            rows["node"][sequences], self.step_values["tokens"][sequences, lengths - 1]
        )
        rows["node"][sequences] = self.step_values["path"][sequences, lengths] = children

    def _apply_stop_rule(self, rule: StopRule, sequences: np.ndarray) -> None:
        rows, steps = self.rows, self.rows["length"][sequences]
        was_visible = rows["flags"][sequences] & VISIBLE > 0
        token_flags = rule.classify_tokens(self.step_values["tokens"][sequences, steps])
        rows["flags"][sequences] |= token_flags
        is_candidate = was_visible & (rows["flags"][sequences] & MAY_STOP > 0)
        candidates = sequences[is_candidate]
        # MAY_STOP lasts one more step, since a stop in the first token after a trace takes effect then.
        rows["flags"][candidates] = VISIBLE | token_flags[is_candidate]
        lengths = rows["length"][candidates]
        keys = self._compute_token_keys(candidates, lengths)
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        columns = (
            column[candidates[first]].tolist()
            for column in (
                self.step_values["tokens"][:, : lengths.max(initial=0) + 1],
                rows["length"],
                rows["is_trace_open"],
            )
        )
        answer_lengths = [
            rule.find_answer_length(tokens[: length + 1], is_trace_open) or length + 1
            for tokens, length, is_trace_open in zip(*columns, strict=True)
        ]
        stop_lengths = lengths + 1 - np.array(answer_lengths, np.int64)[inverse]
        rows["stop_length"][candidates], rows["is_active"][candidates] = stop_lengths, stop_lengths == 0
        rows["length"][candidates] -= (stop_lengths - 1).clip(min=0)

    def _compute_token_keys(self, sequences: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return a number that is equal for the sequences of one prompt with equal tokens up to `steps`."""
        slots, slot_count = sequences // len(self.specs), len(self.rows) // len(self.specs)
        branches = self.step_values["path"][sequences, steps] * slot_count + slots
        return np.asarray(
            branches * self.model.vocabulary_size + self.step_values["tokens"][sequences, steps]
        )

    def pop_completions(self, slots: Sequence[int]) -> list[list[Completion]]:
        """Return the finished sequences of each prompt slot, with their states, and clear their rows."""
        count = len(self.specs)
        sequences = (np.array(slots)[:, None] * count + np.arange(count)).ravel()
        self.rows["node"][sequences] = 0
        last_steps = self.rows["length"][sequences] + self.rows["stop_length"][sequences] - 1
        token_indices = np.unique(self._compute_token_keys(sequences, last_steps), return_inverse=True)[1]
        keys = token_indices * count + np.tile(self._first_spec_indices, len(slots))
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        completions = self._build_completions(sequences[first])
        return [[completions[index] for index in indices] for indices in inverse.reshape(-1, count).tolist()]

    def _build_completions(self, sequences: np.ndarray) -> list[Completion]:
        rows = self.rows.take(sequences)
        step_count = (rows["length"] + rows["stop_length"]).max()
        paths = self.step_values["path"][sequences, 1 : step_count + 1]
        has_state = np.arange(paths.shape[1]) < rows["length"][:, None]
        state_rows, last_states = np.zeros(paths.shape, np.int64), np.empty((len(rows), 0, 0), np.float32)
        has_state &= (has_capture_points := len(self.executor.capture_points) > 1)
        nodes, state_rows[has_state] = np.unique(paths[has_state], return_inverse=True)
        state_table = self.executor.get_states(nodes, slice(-1)).cpu()
        if has_capture_points:
            last_rows = torch.from_numpy(state_rows[np.arange(len(rows)), rows["length"] - 1])
            last_states = state_table.index_select(0, last_rows).float().numpy()
        columns = [
            rows[name].tolist() for name in ("sampling_index", "length", "stop_length", "is_trace_open")
        ]
        columns += [
            self.step_values["tokens"][sequences, :step_count].tolist(),
            self.step_values["scores"][sequences, :step_count],
        ]
        return [
            Completion(
                self.samplings[sampling_index],
                tokens[:end],
                tokens[end : end + stop_length],
                scores[:end],
                state_table,
                indices[:end],
                states,
                is_trace_open,
            )
            for sampling_index, end, stop_length, is_trace_open, tokens, scores, indices, states in zip(
                *columns, state_rows, last_states, strict=True
            )
        ]
