"""Continuous batching on the prefix tree: prompts enter as capacity allows, and leave as they finish."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from .executor import Executor, Hooks, check_backoff
from .model import Model
from .prefix_tree import ROOT
from .sequence import Completion, SequenceSpec, SequenceTable

PROMPT_END_EDIT = 1
type Result = tuple[int, list[Completion], Tensor]


@dataclass(frozen=True)
class DecodeRequest:
    """Prompts, and the sequences that continue each of them. With no `specs`, it is a plain forward pass."""

    prompts: Sequence[Sequence[int]]
    capture_points: Sequence[str] = ()
    hooks: Hooks | None = None
    whole_prompt: bool = False
    """Whether to return the states of all prompt tokens, and not only the last one's."""
    specs: Sequence[SequenceSpec] = ()
    draw_uniforms: Callable[[int], np.ndarray | None] = lambda index: None
    """Returns a prompt's random numbers [spec, step]."""
    responses: Sequence[Sequence[int]] | None = None
    """Tokens that are teacher-forced in place of each prompt's greedy answer."""


class _Scheduler:
    def __init__(self, executor: Executor, request: DecodeRequest, indices: set[int]) -> None:
        self.executor, self.tree, self.request = executor, executor.tree, request
        lengths = [spec.sampling.max_new_tokens for spec in request.specs]
        self.max_new_nodes = sum(lengths)
        step_count = max([0, *lengths, *map(len, request.responses or ())])
        self.table = SequenceTable(executor, request.specs, step_count)
        # In sorted order, a prompt shares no more with any earlier one than with the one just before it.
        self.queue = sorted(indices, key=lambda index: list(request.prompts[index]), reverse=True)
        self.running: dict[int, tuple[int, np.ndarray]] = {}
        """For each slot of the sequence table, its prompt's index and nodes."""
        self.latest_path = np.empty(0, np.int64)

    def _add_prompt(self, prompt: Sequence[int]) -> np.ndarray:
        # A hook may treat the end of a prompt specially, so under hooks it is no other prompt's middle.
        if self.executor.hooks:
            body = self.tree.add_path(prompt[:-1])
            end = self.tree.add_path(prompt[-1:], int(body[-1]) if len(body) else ROOT, PROMPT_END_EDIT)
            self.tree.nodes["ends_prompt"][end] = True
            return np.concatenate([body, end])
        return self.tree.add_path(prompt)

    def _admit_prompts(self) -> dict[int, np.ndarray | None]:
        """Fill the next batch, while the cache has room for what the running sequences will still add.

        Return the slot of each new prompt, with the nodes of its response if it has one.
        """
        request, reserved_count = self.request, self.table.count_future_nodes()
        free_slots = (slot for slot in count() if slot not in self.running)
        admitted: dict[int, np.ndarray | None] = {}
        while self.queue and max(len(self.tree.pending), len(self.running)) < self.executor.batch_size:
            reserved_count += self.max_new_nodes
            if self.running and self.tree.size + reserved_count > self.executor.max_cached_nodes:
                break
            index, slot = self.queue.pop(), next(free_slots)
            self.latest_path = path = self._add_prompt(request.prompts[index])
            self.running[slot], admitted[slot] = (index, path), None
            if request.responses is not None:
                admitted[slot] = self.tree.add_path(request.responses[index], int(path[-1]))
        return admitted

    def _pop_results(self) -> list[Result]:
        slots = np.fromiter(self.running, np.int64)
        ends = np.array([path.item(-1) for _, path in self.running.values()])
        is_finished = self.tree.nodes["has_run"][ends]
        if spec_count := len(self.request.specs):
            is_finished &= ~self.table.rows["is_active"].reshape(-1, spec_count)[slots].any(axis=1)
        if not (finished := slots[is_finished].tolist()):
            return []
        indices, paths = zip(*map(self.running.pop, finished), strict=True)
        paths = paths if self.request.whole_prompt else tuple(path[-1:] for path in paths)
        states = self.executor.get_states(np.concatenate(paths), slice(-1)).cpu().split(list(map(len, paths)))
        completions = self.table.pop_completions(finished) if spec_count else [[] for _ in finished]
        leaves = [ends[~is_finished], self.latest_path[-1:], self.table.rows["node"]]
        self.tree.retain_paths(np.concatenate(leaves))
        return list(zip(indices, completions, states, strict=True))

    def run_batch(self) -> Iterator[Result]:
        """Start new sequences and yield the previous batch's results while the device computes this one."""
        results = self._pop_results() if self.running else []
        admitted = self._admit_prompts()
        with torch.inference_mode():
            self.executor.run_batch()
            for slot, response_path in admitted.items() if self.request.specs else ():
                index, path = self.running[slot]
                self.table.start_sequences(slot, path, self.request.draw_uniforms(index), response_path)
            draws = self.table.start_draws()
        yield from results
        if draws is not None:
            self.table.finish_draws(draws)


def decode_prompts(model: Model, request: DecodeRequest) -> Iterator[Result]:
    """Yield each prompt's index, completions and states [token, capture point, d], as prompts finish.

    States are on the CPU. If the device runs out of memory, unfinished prompts restart in smaller batches.
    """
    remaining = set(range(len(request.prompts)))
    capture_points = [*request.capture_points, model.residual_names[-1]]
    for backoff in count():
        scheduler = _Scheduler(Executor(model, capture_points, request.hooks, backoff), request, remaining)
        try:
            while remaining:
                for result in scheduler.run_batch():
                    remaining.remove(result[0])
                    yield result
            return
        except torch.OutOfMemoryError as error:
            check_backoff(model, backoff, error)
        del scheduler  # frees its cache before the next one measures the free memory


def capture_states(
    model: Model,
    prompts: Sequence[Sequence[int]],
    capture_points: Sequence[str],
    hooks: Hooks | None = None,
    whole_prompt: bool = False,
) -> Iterator[tuple[int, Tensor]]:
    """Yield each prompt's index and its states [token, capture point, d] on the CPU."""
    for index, _, states in decode_prompts(
        model, DecodeRequest(prompts, capture_points, hooks, whole_prompt)
    ):
        yield index, states
