"""Showing by log-probabilities that vLLM computes with the weights that it was sent."""

import contextlib
import random
from collections.abc import Callable, Iterator, Set

import torch
from torch import Tensor

from rollwise.engines.vllm.engine import VllmEngine
from rollwise.errors import RollwiseError
from rollwise.learner.learner import Learner

PROBE_TOKENS = 32
CLEAR_MARGIN = 5  # an engine must be this many times nearer to new weights than old ones are


async def prove_sync(engine: VllmEngine, learner: Learner, version: int) -> None:
    """Plant two large changes in turn, see vLLM follow each, and leave it on the true weights."""
    tokens, tables = _probe(learner), vocabulary_tables(learner)
    matrices = {
        parameter for parameter in learner.policy.parameters() if parameter.ndim > 1
    } - tables
    plants: dict[str, tuple[Set[Tensor], Callable[[Tensor], Tensor]]] = {
        "embedding and output head": (tables, lambda weight: weight.flip(0)),
        "layers": (matrices, lambda weight: weight / 2),
    }
    true = learner.policy.logprobs(tokens)
    for part, (parameters, change) in plants.items():
        with planted(parameters, change):
            expected = learner.policy.logprobs(tokens)
            await engine.load_weights(learner.weights(), version)
        shift = float((expected - true).abs().mean())
        for server, gap in await _gaps(engine, tokens, expected):
            if not gap <= shift / CLEAR_MARGIN:
                raise RollwiseError(
                    f"{server} does not follow a weight sync. A planted change to the {part} "
                    f"moved log-probabilities by {shift:.3g}, and it is {gap:.3g} from the result"
                )
    await engine.load_weights(learner.weights(), version)
    await check_parity(engine, learner)


async def check_parity(engine: VllmEngine, learner: Learner) -> float:
    """The largest mean gap between the learner and any copy of the model in the engine."""
    tokens = _probe(learner)
    server, gap = max(
        await _gaps(engine, tokens, learner.policy.logprobs(tokens)), key=lambda g: g[1]
    )
    if not gap <= learner.max_logprob_gap:
        raise RollwiseError(
            f"{server} disagrees with the learner after a weight sync: log-probabilities differ "
            f"by {gap:.3g} per token, and the limit is {learner.max_logprob_gap:g}"
        )
    return gap


class ProbeWatch:
    """Checks syncs for which no worker can vouch: by parity, and by the probe having moved.

    Parity cannot see one small step. But a server scores a probe the same to the last bit until
    its weights change.
    """

    def __init__(self, engine: VllmEngine, learner: Learner) -> None:
        self._engine, self._learner = engine, learner
        self._before: tuple[Tensor, list[tuple[str, list[float]]]] | None = None

    async def check(self) -> None:
        await check_parity(self._engine, self._learner)
        tokens = _probe(self._learner)
        ours, theirs = self._learner.policy.logprobs(tokens), await self._engine.score(tokens)
        if self._before and (ours != self._before[0]).float().mean() > 0.5:
            for (server, now), (_, before) in zip(theirs, self._before[1], strict=True):
                if now == before:
                    raise RollwiseError(f"weight sync: {server} still has its previous weights")
        self._before = ours, theirs


def vocabulary_tables(learner: Learner) -> set[Tensor]:
    model = learner.policy.model
    return {model.get_input_embeddings().weight, model.get_output_embeddings().weight}


def _probe(learner: Learner) -> list[int]:
    vocabulary = learner.policy.model.get_input_embeddings().weight.shape[0]
    return random.Random(0).choices(range(min(vocabulary, 1000)), k=PROBE_TOKENS)


async def _gaps(engine: VllmEngine, tokens: list[int], expected: Tensor) -> list[tuple[str, float]]:
    scores = await engine.score(tokens)
    return [(name, float((torch.tensor(one) - expected).abs().mean())) for name, one in scores]


@contextlib.contextmanager
def planted(parameters: Set[Tensor], change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    originals = {parameter: parameter.data for parameter in parameters}
    try:
        for parameter in parameters:
            parameter.data = change(parameter.data)
        yield
    finally:
        for parameter, original in originals.items():
            parameter.data = original
