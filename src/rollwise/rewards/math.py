"""The built-in `math` reward: is the response's final answer the reference answer?"""

import functools
import logging
import re
import threading
from typing import Any

from math_verify import parse, verify

from rollwise.rewards.built_in import as_text

SECONDS = 5
# GSM8K's closing line. Markdown headings start the same way, so a number must come next.
_HASHES = re.compile(r"####[ \t]*(?:\\?\$)?(-?[\d.,/]*\d)(?![.)]?[ \t]+\S[^\n]*\n\s*\S|\d)")
_LAST_LINE = re.compile(r"(?im)^(?:A|(?:Final )?Answer):[ \t]*\$?(-?[\d.,/]*\d)\.?\s*\Z")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")

logging.getLogger("math_verify").setLevel(logging.ERROR)


def math_reward(response: str, answer: str | float) -> float:
    # math-verify's deadline is an alarm signal, which only the main thread can have.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else None
    reference = _reference(as_text(answer), seconds)
    given = parse(_marked_answer(response) or response, parsing_timeout=seconds)
    return float(verify(reference, given, timeout_seconds=seconds))


@functools.lru_cache(maxsize=1024)
def _reference(answer: str, seconds: int | None) -> list[Any]:
    bare = not re.search(r"(?<!\\)\$.*\$|\n|[A-Za-z]{2,} [A-Za-z]{2,} ", answer.strip())
    text = _marked_answer(answer) or (rf"\boxed{{{answer}}}" if bare else answer)
    if not answer.strip() or not (parsed := parse(text, parsing_timeout=seconds)):
        raise ValueError(f"no mathematical answer found in the reference {answer[:200]!r}")
    return parsed


def _marked_answer(text: str) -> str | None:
    """The last answer that is marked by a box, by `####` or by a closing `Answer:`, as a box."""
    numbers = (*_HASHES.finditer(text), *_LAST_LINE.finditer(text))
    marked = [(match.start(), rf"\boxed{{{match[1]}}}") for match in numbers]
    if boxes := list(_BOX.finditer(text)):
        depth = 1
        for brace in _BRACE.finditer(text, boxes[-1].end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                marked.append((boxes[-1].start(), text[boxes[-1].start() : brace.end()]))
                break
    return max(marked)[1] if marked else None
