"""Finding a reward function, and calling it in the convention that its signature shows."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from rollwise import user_code
from rollwise.errors import RollwiseError
from rollwise.records import Prompt, Sample

BUILT_IN = {"math": "rollwise.rewards.math:math_reward"}
RewardSpec = str | Callable[..., Any]


@dataclass(frozen=True)
class Signature:
    """What a reward function asks for."""

    batched: bool  # TRL's convention: one call takes a group's responses
    columns: frozenset[str]  # the data columns that it cannot do without


@dataclass(frozen=True)
class Verdict:
    scores: list[float | None]
    error: str | None = None


class RewardFunction:
    def __init__(self, spec: RewardSpec) -> None:
        self._function = _find(spec) if isinstance(spec, str) else spec
        parameters = inspect.signature(self._function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._names = set(named)
        batched = "completions" in named
        if not batched and "response" not in named:
            raise RollwiseError(
                "a reward function needs a parameter named `response` (one text) or `completions` "
                f"(a list, as in TRL); this one has ({', '.join(named)})"
            )
        supplied = _arguments(batched, Prompt("", []), [Sample(0)], ())
        required = {name for name, p in named.items() if p.default is p.empty}
        self.signature = Signature(batched, frozenset(required - set(supplied)))

    async def score(
        self, prompt: Prompt, samples: Sequence[Sample], columns: Collection[str]
    ) -> Verdict:
        """Make one call. `columns` are all that the data has; a row that lacks one gives None."""
        batched = self.signature.batched
        arguments = _arguments(batched, prompt, samples, columns)
        if not self._takes_any:
            arguments = {name: value for name, value in arguments.items() if name in self._names}
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = await result
        except Exception as error:
            return Verdict([None] * len(samples), user_code.traceback_of(error))
        try:
            scores = [_as_score(value) for value in (result if batched else [result])]
        except (TypeError, ValueError):
            scores = []
        if len(scores) != len(samples):
            wanted = f"a list of {len(samples)} numbers" if batched else "a number"
            return Verdict([None] * len(samples), f"it returned {result!r:.200}, not {wanted}")
        return Verdict(scores)


def _arguments(
    batched: bool, prompt: Prompt, samples: Sequence[Sample], columns: Collection[str]
) -> dict[str, Any]:
    if not batched:
        return {**prompt.columns, "prompt": prompt.content, "response": samples[0].text}
    is_text = isinstance(prompt.content, str)
    return {
        **{name: [prompt.columns.get(name)] * len(samples) for name in columns if name != "prompt"},
        "prompts": [prompt.content] * len(samples),
        "completions": [
            s.text if is_text else [{"role": "assistant", "content": s.text}] for s in samples
        ],
        "completion_ids": [list(s.token_ids) for s in samples],
    }


def _as_score(value: Any) -> float | None:
    if isinstance(value, str):
        raise TypeError
    return float(value) if value is not None and math.isfinite(value) else None


def _find(spec: str) -> Callable[..., Any]:
    source, _, name = BUILT_IN.get(spec, spec).rpartition(":")
    if not source:
        close = difflib.get_close_matches(spec.lower(), BUILT_IN, n=1)
        raise RollwiseError(
            f"unknown reward {spec!r}; "
            + (f"did you mean {close[0]!r}? " if close else "")
            + f"name a built-in ({', '.join(BUILT_IN)}) or file.py:function"
        )
    return user_code.find(f"{source}:{name}")
