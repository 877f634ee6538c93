"""Reading a prompt file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError
from rollwise.records import Messages

MAX_ROW_CHARACTERS = 2**24
PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("answer", "label", "solution", "ground_truth")
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Row:
    where: str  # file and line, for messages
    content: str | Messages
    columns: dict[str, Any]  # every column, with the reference answer under `answer` too


def read_rows(path: Path) -> list[Row]:
    rows = [_to_row(where, record) for where, record in _records(path)]
    if not rows:
        raise RollwiseError(f"{path} has no rows")
    return rows


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                where = f"{path}, line {number}"
                if len(line) > MAX_ROW_CHARACTERS:
                    raise RollwiseError(f"{where}: over {MAX_ROW_CHARACTERS:,} characters long")
                if line.strip():
                    yield where, _parse(where, line)
    except OSError as error:
        raise RollwiseError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RollwiseError(f"{path} is not UTF-8 text; save it as UTF-8 JSONL") from None


def _parse(where: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise RollwiseError(f"{where}: expected one JSON object per line ({cause})") from None


def _to_row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise RollwiseError(f"{where}: expected one JSON object per line")
    content = _find(record, PROMPT_COLUMNS)
    answer = _find(record, ANSWER_COLUMNS)
    if content is None:
        raise RollwiseError(
            f"{where}: no prompt. Expected a column named {' or '.join(PROMPT_COLUMNS)}; "
            f"the row has {', '.join(record) or 'none'}"
        )
    if not isinstance(content, str):
        if not isinstance(content, list):
            raise RollwiseError(f"{where}: a prompt is text, or a list of messages")
        content = [_message(where, item) for item in content]
        # Closing assistant turns are the reference answer, which the model must not see.
        while content and content[-1]["role"] == "assistant":
            reference = content.pop()["content"]
            answer = reference if answer is None else answer
    texts = [content] if isinstance(content, str) else [message["content"] for message in content]
    if not any(text.strip() for text in texts):
        raise RollwiseError(f"{where}: the prompt is empty")
    return Row(where, content, record if answer is None else record | {"answer": answer})


def _find(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value of the first of `names` that the row has, in any letter case."""
    folded = {key.strip().lower(): value for key, value in record.items()}
    return next((folded[name] for name in names if folded.get(name) is not None), None)


def _message(where: str, item: Any) -> dict[str, Any]:
    """A chat template would drop or misplace a role that is spelled another way."""
    fields = {key.strip().lower(): v for key, v in item.items()} if isinstance(item, dict) else {}
    if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
        raise RollwiseError(f"{where}: each message needs a role and text content")
    if (role := fields["role"].strip().lower()) not in ROLES:
        raise RollwiseError(f"{where}: the role {fields['role']!r} is none of {', '.join(ROLES)}")
    return fields | {"role": role}
