"""Showing by log-probabilities that vLLM computes with the weights that it was sent."""

import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable

import torch
from torch import Tensor

from rollwise.distributed.group import WorkerGroup
from rollwise.distributed.worker import Worker
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.errors import RollwiseError
from rollwise.utils.tasks import uninterrupted

PROBE_TOKENS = 32
LONG_PROBE_TOKENS = 1024  # vllm-ascend sends tokens to their experts another way past 512
CLEAR_MARGIN = 5  # an engine must be this many times nearer to new weights than old ones are
TABLES, LAYERS = "embedding and output head", "layers"
ALTERED = "A server that you attached may still hold the altered weights of this check; restart it."
Scored = list[tuple[str, list[float]]]  # the probe's log-probabilities, by server


class SyncVerifier:
    """Compares vLLM with the learner on a fixed sequence of tokens, the probe."""

    def __init__(
        self, workers: WorkerGroup, vocabulary: int, max_gap: float, length: int = PROBE_TOKENS
    ) -> None:
        self._workers, self._max_gap = workers, max_gap
        self._tokens = random.Random(0).choices(range(min(vocabulary, 1000)), k=length)
        self._last_sync: tuple[Tensor, Scored] | None = None

    async def prepare(self) -> None:
        """Have the learner score the probe for `check_at_start`.

        Call this before vLLM takes its memory, since a sharded pass gathers whole layers.
        """
        self._true = await self._score()
        self._changed = {}
        for part in (TABLES, LAYERS):
            async with planted(self._workers, part):
                self._changed[part] = await self._score()

    async def check_at_start(self, engine: VllmEngine, version: int) -> None:
        """Plant two large changes in turn, see vLLM follow each, and end on the true weights.

        A vLLM with sleep mode sleeps before it gets those, so that waking is tested too.
        """
        if all(replica.client.process for replica in engine.replicas):
            await self._check_changes(engine, version)
            if engine.sleeps:
                await engine.sleep()
            await engine.sync(version, verify=False)
        else:
            async with syncing_afterwards(lambda: engine.sync(version, verify=False)):
                await self._check_changes(engine, version)
        self._last_sync = self._true, await self._check_parity(engine, self._true)

    async def check_sync(self, engine: VllmEngine) -> None:
        """Check a sync for which vLLM's workers cannot vouch: by parity, and by the probe moving.

        Parity cannot see one small step. But a server scores the probe the same to the last bit
        until its weights change.
        """
        ours = await self._score()
        theirs = await self._check_parity(engine, ours)
        if self._last_sync and (ours != self._last_sync[0]).float().mean() > 0.5:
            for (server, now), (_, before) in zip(theirs, self._last_sync[1], strict=True):
                if now == before:
                    raise RollwiseError(f"weight sync: {server} still has its previous weights")
        self._last_sync = ours, theirs

    async def _check_changes(self, engine: VllmEngine, version: int) -> None:
        for part, expected in self._changed.items():
            async with planted(self._workers, part):
                await engine.sync(version, verify=False)
            shift = float((expected - self._true).abs().mean())
            for server, gap in _gaps(await engine.score(self._tokens), expected):
                if not gap <= shift / CLEAR_MARGIN:
                    raise RollwiseError(
                        f"{server} does not follow a weight sync. A planted change to the {part} "
                        f"moved log-probabilities by {shift:.3g}, and it is {gap:.3g} from the "
                        "result"
                    )

    async def _check_parity(self, engine: VllmEngine, ours: Tensor) -> Scored:
        """Return the servers' scores of the probe, if they agree with the learner's."""
        theirs = await engine.score(self._tokens)
        for server, gap in _gaps(theirs, ours):
            if not gap <= self._max_gap:
                raise RollwiseError(
                    f"{server} disagrees with the learner after a weight sync: log-probabilities "
                    f"differ by {gap:.3g} per token, and the limit is {self._max_gap:g}"
                )
        return theirs

    async def _score(self) -> Tensor:
        return (await self._workers.all(Worker.score_probe, self._tokens))[0]


@contextlib.asynccontextmanager
async def planted(workers: WorkerGroup, part: str) -> AsyncIterator[None]:
    """Within the block, the learner's `TABLES` or `LAYERS` hold a large change."""
    await workers.all(Worker.plant_change, in_tables=part == TABLES, undo=False)
    try:
        yield
    finally:
        await uninterrupted(workers.all(Worker.plant_change, in_tables=part == TABLES, undo=True))


@contextlib.asynccontextmanager
async def syncing_afterwards(sync: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Sync the true weights at the end, even after a failure: an attached server outlives us."""
    try:
        yield
    except BaseException as failure:
        try:
            await uninterrupted(sync())
        except RollwiseError:
            if isinstance(failure, RollwiseError):
                failure.args = (f"{failure}\n{ALTERED}",)
        raise
    await sync()


def _gaps(scores: Scored, expected: Tensor) -> list[tuple[str, float]]:
    return [(name, float((torch.tensor(one) - expected).abs().mean())) for name, one in scores]
