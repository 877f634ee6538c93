"""Finding the prompt and the reference answer in a record, in any of the usual layouts."""

import ast
import functools
import json
import re
from typing import Any, NamedTuple

from rollwise.config import DataConfig
from rollwise.errors import RollwiseError
from rollwise.records import Messages

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "query", "input")
ANSWER_COLUMNS = ("reward_model.ground_truth", "answer", "label", "solution", "ground_truth")
ROLES = ("system", "developer", "user", "assistant", "tool")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content)\1\s*:""")


class Row(NamedTuple):
    where: str  # file and line, for messages
    content: str | Messages
    columns: dict[str, Any]  # every column, with the reference answer under `answer` too


def to_row(where: str, record: Any, config: DataConfig) -> Row:
    if not isinstance(record, dict):
        raise RollwiseError(f"{where}: expected one JSON object, of columns and their values")
    names = (config.prompt_column,) if config.prompt_column else PROMPT_COLUMNS
    content, answer = find(record, names), find_answer(where, record, config)
    if content is None and _matching(tuple(record), names):
        raise RollwiseError(f"{where}: the prompt is empty")
    # In Alpaca's layout, `input` is only a part of the prompt.
    if content is None or (
        not config.prompt_column and "instruction" in record and content is record.get("input")
    ):
        raise RollwiseError(
            f"{where}: no prompt. Expected a column named {' or '.join(names)}, or "
            f"data.prompt_column; the row has {', '.join(map(str, record)):.200}"
        )
    if isinstance(content, str) and _WRITTEN_MESSAGES.match(content):
        content = _read_messages(where, content)
    if isinstance(content, str):
        is_empty = not content.strip()
    elif isinstance(content, list):
        content = [_message(where, item) for item in content]
        # Closing assistant turns are the reference answer, which the model must not see.
        closing = []
        while content and content[-1]["role"] in ("assistant", "tool"):
            closing.append(content.pop())
        answer = closing[0]["content"] if closing and answer is None else answer
        is_empty = not any(message["content"].strip() for message in content)
    else:
        raise RollwiseError(f"{where}: a prompt is text, or a list of messages")
    if is_empty:
        raise RollwiseError(f"{where}: the prompt is empty")
    return Row(where, content, record if answer is None else record | {"answer": answer})


def find_answer(where: str, record: dict[str, Any], config: DataConfig) -> Any:
    if not config.answer_column:
        return find(record, ANSWER_COLUMNS)
    if (answer := find(record, (config.answer_column,))) is None:
        raise RollwiseError(f"{where}: no value in data.answer_column ({config.answer_column})")
    return answer


def find(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value of the first of `names` that the row has, in any letter case."""
    for key, inner in _matching(tuple(record), names):
        value = record[key]
        if inner:
            value = find(value, (inner,)) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


@functools.lru_cache(maxsize=256)
def _matching(keys: tuple[Any, ...], names: tuple[str, ...]) -> list[tuple[Any, str]]:
    """The keys that hold `names`, in their order, each with the rest of a dotted name."""
    found = []
    for name in names:
        for outer, inner in dict([(name, ""), name.partition(".")[::2]]).items():
            alike = [key for key in keys if str(key).strip().lower() == outer.lower()]
            found += [(key, inner) for key in sorted(alike, key=lambda key: key != outer)]
    return found


def _read_messages(where: str, text: str) -> Any:
    """A table's cell holds a list as JSON, or as Python prints it."""
    try:
        return (
            ast.literal_eval(text.strip()) if text.lstrip("[{ \n")[0] == "'" else json.loads(text)
        )
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise RollwiseError(
            f"{where}: the prompt opens as a list of messages, but is none"
        ) from None


def _message(where: str, item: Any) -> dict[str, Any]:
    """A chat template would drop or misplace a role that is spelled another way."""
    given = item.items() if isinstance(item, dict) else ()
    fields = {str(key).strip().lower(): value for key, value in given if value is not None}
    role, content = (
        fields.get("role"),
        fields.get("content", "" if "tool_calls" in fields else None),
    )
    if isinstance(content, list):  # parts, as in OpenAI's API
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, texts)) if all(isinstance(t, str) for t in texts) else None
    if not (isinstance(role, str) and isinstance(content, str)):
        raise RollwiseError(f"{where}: each message needs a role and text content")
    if (known := role.strip().lower()) not in ROLES:
        raise RollwiseError(f"{where}: the role {role!r} is none of {', '.join(ROLES)}")
    return fields | {"role": known, "content": content}
