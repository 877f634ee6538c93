"""Which prompt comes when, and the seeds of its samples. Both follow from a place in the run."""

import functools

import numpy as np

_ORDER, _SAMPLES = 0, 1  # separate streams of the run's seed


def prompt_index(seed: int, place: int, count: int) -> int:
    """The prompt at `place` in a run over `count` prompts. Each epoch is a fresh shuffle."""
    epoch, offset = divmod(place, count)
    return int(_shuffle(seed, epoch, count)[offset])


def sample_seeds(seed: int, place: int, samples: int) -> range:
    """Consecutive seeds, since an engine given seed s draws its i-th sample with s + i."""
    state = np.random.SeedSequence(seed, spawn_key=(_SAMPLES, place)).generate_state(1, np.uint64)
    first = int(state[0]) >> 2
    return range(first, first + samples)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    # numpy keeps raw streams stable between releases, but not `permutation`.
    stream = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch)))
    return np.argsort(stream.random_raw(count), kind="stable")
