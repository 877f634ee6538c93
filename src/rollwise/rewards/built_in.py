"""The built-in rewards other than `math`, and finding a reward by its name."""

import difflib
import functools
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from rollwise import extras, user_code
from rollwise.errors import RollwiseError

BUILT_IN = {
    "math": "rollwise.rewards.math:math_reward",
    "exact": f"{__name__}:exact",
    "reasoning_gym": f"{__name__}:reasoning_gym",
}


def find(spec: str | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(spec, str):
        return spec
    if spec.startswith("regex:"):
        try:
            return matcher(re.compile(spec.removeprefix("regex:"), re.DOTALL))
        except re.error as error:
            raise RollwiseError(f"the reward {spec!r} is no regular expression: {error}") from None
    if spec == "reasoning_gym":
        extras.load(spec, "this reward")
    if spec not in BUILT_IN and ":" not in spec:
        names = [*BUILT_IN, "regex:PATTERN"]
        close = difflib.get_close_matches(spec.lower(), names, n=1, cutoff=0.5)
        raise RollwiseError(
            f"unknown reward {spec!r}; "
            + (f"did you mean {close[0]!r}? " if close else "")
            + f"name a built-in ({', '.join(names)}) or file.py:function"
        )
    return user_code.find(BUILT_IN.get(spec, spec))


def exact(response: str, answer: Any) -> float:
    """Equal but for the space around it. A list holds several right answers."""
    right = answer if isinstance(answer, list) else [answer]
    return float(final_text(response) in [as_text(one).strip() for one in right])


def matcher(pattern: re.Pattern[str]) -> Callable[..., float]:
    """With a group, its last match must be the answer. Without one, any match will do."""

    def extracts(response: str, answer: Any) -> float:
        found = [match[1] for match in pattern.finditer(response)]
        return exact(found[-1] or "", answer) if found else 0.0

    return extracts if pattern.groups else lambda response: float(bool(pattern.search(response)))


def reasoning_gym(
    response: str, question: str, metadata: dict[str, Any], answer: Any = None
) -> float:
    _, opened, rest = response.rpartition("<answer>")
    given = rest.partition("</answer>")[0].strip() if opened else final_text(response)
    entry = {"question": question, "answer": answer, "metadata": metadata}
    return _gym_scorer(metadata["source_dataset"])(given, entry)


def final_text(response: str) -> str:
    return response.rpartition("</think>")[2].strip()


def as_text(answer: Any) -> str:
    if isinstance(answer, str | bool):
        return str(answer)
    if isinstance(answer, int | float | Decimal):  # 72.0 is 72, and 1e-05 has no letter in it
        text = format(Decimal(str(answer)), "f")
        return text.rstrip("0").rstrip(".") if "." in text else text
    raise TypeError(f"the reference answer must be text or a number, not {answer!r}")


@functools.cache
def _gym_scorer(task: str) -> Callable[..., float]:
    return extras.load("reasoning_gym", "this reward").get_score_answer_fn(task)
