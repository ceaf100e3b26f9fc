"""Each sample's random numbers: those of `np.random.default_rng([seed, sample index, item digest])`.

NumPy takes 9 µs to seed one generator, which would be a sixth of the engine's work on the host. So the hash
of its `SeedSequence`, whose output NumPy keeps stable, is computed here for all generators at once.
"""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISeedSequence

from ..utils.hashing import compute_digest

POOL_SIZE = 4


class _HashedSeed(ISeedSequence):
    def __init__(self, state: np.ndarray) -> None:
        self.state = state

    def generate_state(self, *_: Any, **__: Any) -> np.ndarray:
        return self.state


def _create_hasher(constant: int, multiplier: int) -> Callable[[np.ndarray], np.ndarray]:
    def hash_words(words: np.ndarray) -> np.ndarray:
        nonlocal constant
        words = (words ^ constant) * (constant := constant * multiplier % 2**32)
        return words ^ words >> 16

    return hash_words


def _hash_seeds(entropy: np.ndarray) -> np.ndarray:
    """Map 32-bit words [4 or more, generator] to the states [generator, 4] that seed PCG64."""
    hash_words = _create_hasher(0x43B0D7E5, 0x931E8875)
    words = [*map(hash_words, entropy[:POOL_SIZE]), *entropy[POOL_SIZE:]]
    for source, target in permutations(range(len(words)), 2):
        if target < POOL_SIZE:
            mixed = 0xCA01F9DD * words[target] - 0x4973F715 * hash_words(words[source])
            words[target] = mixed ^ mixed >> 16
    return np.stack(list(map(_create_hasher(0x8B51F9DD, 0x58F38DED), 2 * words[:POOL_SIZE])), 1).view("<u8")


class RandomStreams:
    """The streams of every item. `keys` has a (seed, sample index) for each sequence, or None if greedy."""

    def __init__(self, ids: Sequence[str], keys: Sequence[tuple[int, int] | None]) -> None:
        distinct_keys = list(dict.fromkeys(filter(None, keys)))
        self._rows = np.array([distinct_keys.index(key) + 1 if key else 0 for key in keys])
        self._states = np.empty((len(ids), len(distinct_keys), POOL_SIZE), np.uint64)
        digests = np.array([int(compute_digest(item), 16) for item in ids], "<u8").view("<u4").reshape(-1, 2)
        for seed in {seed for seed, _ in distinct_keys}:
            columns = [column for column, key in enumerate(distinct_keys) if key[0] == seed]
            seed_words = [
                int(seed) >> shift & 2**32 - 1 for shift in range(0, int(seed).bit_length() or 1, 32)
            ]
            indices = [distinct_keys[column][1] for column in columns]
            entropy = np.array(np.broadcast_arrays(*seed_words, indices, *digests.T[..., None]), np.uint32)
            states = _hash_seeds(entropy.reshape(len(entropy), -1))
            self._states[:, columns] = states.reshape(len(ids), len(columns), POOL_SIZE)

    def draw_uniforms(self, index: int, step_count: int) -> np.ndarray:
        """Return the numbers [sequence, step] of item `index`. A greedy sequence gets zeros."""
        uniforms = np.zeros((1 + self._states.shape[1], step_count))
        for state, row in zip(self._states[index], uniforms[1:], strict=True):
            np.random.Generator(np.random.PCG64(_HashedSeed(state))).random(out=row)  # type: ignore[arg-type]
        return uniforms.take(self._rows, axis=0)
