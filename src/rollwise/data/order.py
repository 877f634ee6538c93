"""Which prompt comes when, and the seeds of its samples. Both follow from a place in the run.

Stream 0 is the run's own. Each round of resampling has another, so none moves the run's prompts.
"""

import functools

import numpy as np

_ORDER, _SAMPLES = 0, 1  # separate uses of the run's seed
EVALUATION = 2**20  # a stream


def prompt_index(seed: int, place: int, count: int, stream: int = 0) -> int:
    """The prompt at `place` in a run over `count` prompts. Each epoch is a fresh shuffle."""
    epoch, offset = divmod(place, count)
    return int(_shuffle(seed, epoch, count, stream)[offset])


def sample_seeds(seed: int, place: int, samples: int, stream: int = 0) -> range:
    """Consecutive seeds, since an engine given seed s draws its i-th sample with s + i."""
    first = int(_entropy(seed, _SAMPLES, place, stream).generate_state(1, np.uint64)[0]) >> 2
    return range(first, first + samples)


@functools.lru_cache(maxsize=16)
def _shuffle(seed: int, epoch: int, count: int, stream: int) -> np.ndarray:
    # numpy keeps raw streams stable between releases, but not `permutation`.
    bits = np.random.PCG64(_entropy(seed, _ORDER, epoch, stream))
    return np.argsort(bits.random_raw(count), kind="stable")


def _entropy(seed: int, use: int, place: int, stream: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(use + 2 * stream, place))
