"""Keeping the turns of an episode on one replica, whose prefix cache holds its history."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from rollwise.engines import GENERATION_PROMPT
from rollwise.records import Sample

MAX_REMEMBERED = 65536


class Affinity:
    """Remembers where turns ended, and recognises the next turn of an episode by its token ids.

    One request at most follows each remembered sequence, so a common system prompt draws no crowd.
    A turn is a request for one sample. Those for more are left alone.
    """

    def __init__(self, replicas: int) -> None:
        self._has_choice = replicas > 1
        self._replicas: OrderedDict[int, list[int]] = OrderedDict()  # by a sequence's hash

    def follow(self, prompt: Sequence[int], samples: Sequence[Sample]) -> int | None:
        """Return the replica of the turn that this request goes on from, if there is one."""
        if not self._replicas or len(samples) != 1:
            return None
        for key in reversed(_prefix_hashes(prompt)):
            if replicas := self._replicas.get(key):
                if len(replicas) == 1:
                    del self._replicas[key]
                return replicas.pop()
        return None

    def remember(self, prompt: Sequence[int], samples: Sequence[Sample], replica: int) -> None:
        """Note where a request has ended. The next turn may keep its response, or rewrite it."""
        if not self._has_choice or len(samples) != 1:
            return
        hashes = _prefix_hashes([*prompt, *samples[0].token_ids])
        for length in (len(prompt) - GENERATION_PROMPT, len(hashes) - 1):
            if length > 0:
                self._replicas.setdefault(hashes[length - 1], []).append(replica)
        while len(self._replicas) > MAX_REMEMBERED:
            self._replicas.popitem(last=False)

    def clear(self) -> None:
        """Forget all turns, as the replicas do when their weights change."""
        self._replicas.clear()


def _prefix_hashes(tokens: Sequence[int]) -> list[int]:
    """Return a hash of each prefix, shortest first. A collision only costs a cache miss."""
    weights = np.random.PCG64(0).random_raw(len(tokens))
    return ((np.array(tokens, np.uint64) + 1) * weights).cumsum().tolist()
