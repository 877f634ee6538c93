"""Teachers' own prompts: a column's whole prompt, or the student's prompt with a hint."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollwise.config import Config, TeacherConfig
from rollwise.data.chat import Chat
from rollwise.data.columns import find, is_blank, matching
from rollwise.data.messages import to_content
from rollwise.data.prompts import (
    ALWAYS_MEASURED,
    ROWS_PER_CALL,
    SLACK_TOKENS,
    PromptSet,
    emptied,
    encode,
)
from rollwise.data.rows import Row
from rollwise.data.shown import ShownColumns, own_system, surround
from rollwise.data.store import UNKNOWN_SIZE
from rollwise.errors import RollwiseError
from rollwise.records import Group, Messages, Prompt
from rollwise.teachers.routing import route
from rollwise.utils.log import log
from rollwise.utils.text import excerpt

Cell = str | Messages  # a hint, or a whole prompt


def check_columns(config: Config, rows: Sequence[Row]) -> None:
    """Refuse a teacher's column that no row has, and any cell in it that is no hint or prompt."""
    teachers = _with_own_prompts(config.active_teachers())
    if not teachers:
        return
    first_rows: dict[str, Row] = {}
    present, filled = set(), set()
    for row in rows:
        for name, teacher in _teachers_of(row, teachers, config):
            first_rows.setdefault(name, row)
            if matching(tuple(row.columns), (str(teacher.column),)):
                present.add(name)
            if (cell := _cell(row, teacher)) is not None:
                filled.add(name)
                _check_ending(_teacher_row(row, teacher, cell), teacher, config)
    for name, row in first_rows.items():
        teacher = teachers[name]
        setting = f"{name}.{'hint_column' if teacher.hint_column else 'prompt_column'}"
        if name not in present:
            raise RollwiseError(
                f"{setting} names {teacher.column!r}, which none of its rows has. "
                f"{row.where} has {', '.join(map(str, row.columns)):.200}"
            )
        if name not in filled:
            log.warning(
                f"{setting} ({teacher.column}) is empty in every row, so {name} gets the "
                "student's prompts."
            )


def with_teacher_prompts(
    prompt: Prompt, teachers: Mapping[str, TeacherConfig], chat: Chat, limit: int, vocabulary: int
) -> Prompt:
    """Return `prompt` with the token ids of each teacher that has its own prompt for this row.

    A teacher whose cell is empty gets no entry in `teacher_token_ids`: it reads the student's
    prompt. A prompt of more than `limit` tokens is an error, as is an id outside `vocabulary`.
    """
    token_ids = {}
    for name, teacher in _with_own_prompts(teachers).items():
        where = f'the row of "{excerpt(prompt.question[:1000], 60)}"'
        row = Row(where, prompt.content, dict(prompt.columns))
        if (cell := _cell(row, teacher)) is not None:
            _check_room_for_hint(row, teacher, chat)
            own = _teacher_row(row, teacher, cell)
            (token_ids[name],) = _encode([(name, own)], chat, limit, vocabulary)
    return dataclasses.replace(prompt, teacher_token_ids=token_ids) if token_ids else prompt


def check_prompt_is_kept(group: Group) -> None:
    """Refuse a teacher's own prompt if a context of an episode lacks the row's prompt."""
    prompt = group.prompt
    names = [name for name in group.teachers if name in prompt.teacher_token_ids]
    afters = (fork.after for sample in group.samples for fork in sample.forks)
    if names and any(after < len(prompt.token_ids) - 1 for after in afters):
        raise RollwiseError(
            f"{names[0]} has a prompt of its own, which replaces the row's, but an episode of "
            f'"{excerpt(prompt.question[:1000], 60)}" has a context that does not begin with the '
            f"row's prompt. Unset {names[0]}.hint_column and {names[0]}.prompt_column, or keep the "
            "prompt in every turn: an agent must send it unchanged, and a built-in episode needs "
            "episode.keep_reasoning"
        )


def check_lengths(prompts: PromptSet, config: Config, chat: Chat, limit: int) -> int:
    """Refuse a teacher's prompt of more than `limit` tokens, and return the longest one's length.

    The length is 0 if no teacher has a prompt of its own. A text has no more tokens than bytes, so
    only the largest prompts and those that may be too long are tokenized. In a large data set the
    result can therefore be an upper bound, though never one above `limit`.
    """
    teachers = _with_own_prompts(config.active_teachers())
    longest = 0
    for name, teacher in teachers.items():
        bounds = _upper_bounds(prompts, name, teacher, config, chat)
        order = np.argsort(-bounds, kind="stable")[: np.count_nonzero(bounds)]
        for start in range(0, len(order), ROWS_PER_CALL):
            bound = int(bounds[order[start]])  # of all the prompts that are left
            if bound <= longest or (start >= ALWAYS_MEASURED and bound <= limit):
                longest = max(longest, bound)
                break
            rows = map(prompts.row, np.sort(order[start : start + ROWS_PER_CALL]))
            named = [(name, _teacher_row(row, teacher, _cell(row, teacher) or "")) for row in rows]
            encoded = _encode(named, chat, limit, prompts.vocabulary)
            longest = max(longest, *map(len, encoded))
    return longest


def _upper_bounds(
    prompts: PromptSet, name: str, teacher: TeacherConfig, config: Config, chat: Chat
) -> np.ndarray:
    """Return a bound on the tokens of the teacher's prompt for each row, or 0 where it has none.

    The bound is the student's prompt, which covers the system message and the tools, plus the
    cell's bytes, plus what the template puts around the cell's messages.
    """
    bounds = np.zeros(len(prompts), dtype=np.int64)
    template_tokens: dict[tuple[str, ...], int] = {}  # by the roles of the messages
    for index, student_tokens in enumerate(prompts.lengths.tolist()):
        row = prompts.row(index)
        if not _takes(name, row, config) or (cell := _cell(row, teacher)) is None:
            continue
        _check_room_for_hint(row, teacher, chat)
        if teacher.hint_column:
            bounds[index] = student_tokens + len(str(cell).encode()) + SLACK_TOKENS
            continue
        messages = _as_messages(cell)
        roles = tuple(message["role"] for message in messages)
        if roles not in template_tokens:
            bare = emptied(_teacher_row(row, teacher, cell))
            chat.check_nothing_dropped(bare)
            template_tokens[roles] = len(chat.prompts([bare])[0])
        size = sum(len(message["content"].encode()) for message in messages)
        if any(len(message) > 2 for message in messages):  # such as tool calls
            size = UNKNOWN_SIZE
        bounds[index] = student_tokens + size + template_tokens[roles] + SLACK_TOKENS
    return bounds


def _with_own_prompts(teachers: Mapping[str, TeacherConfig]) -> dict[str, TeacherConfig]:
    return {name: teacher for name, teacher in teachers.items() if teacher.column}


def _teachers_of(
    row: Row, teachers: Mapping[str, TeacherConfig], config: Config
) -> Iterator[tuple[str, TeacherConfig]]:
    return ((name, teacher) for name, teacher in teachers.items() if _takes(name, row, config))


def _takes(name: str, row: Row, config: Config) -> bool:
    return name == "reference" or name == route(config, row.columns, row.where)


def _cell(row: Row, teacher: TeacherConfig) -> Cell | None:
    """Return the hint or the prompt in the teacher's column, or None if the cell is empty."""
    value: Any = find(row.columns, (str(teacher.column),))
    if is_blank(value) or (isinstance(value, str) and value == "[]"):  # a table's empty list
        return None
    where = f"{row.where}, column {teacher.column!r}"
    if teacher.prompt_column:
        cell = to_content(where, value)
    elif isinstance(value, str | int | float | np.number):
        cell = str(value)
    else:
        raise RollwiseError(f"{where}: a hint is text or a number, not {type(value).__name__}")
    text = cell if isinstance(cell, str) else "".join(message["content"] for message in cell)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RollwiseError(f"{where}: the text holds half of a surrogate pair") from None
    return cell if text.strip() else None


def _teacher_row(row: Row, teacher: TeacherConfig, cell: Cell) -> Row:
    """Return the student's row with the teacher's prompt in place of the student's."""
    where = f"{row.where}, column {teacher.column!r}"
    if teacher.hint_column:
        return Row(where, surround(where, row.content, [], [str(cell)]), row.columns)
    system = own_system(row.content)
    if system is not None and own_system(cell) is None:
        cell = [{"role": "system", "content": system}, *_as_messages(cell)]
    return Row(where, cell, row.columns)


def _as_messages(cell: Cell) -> Messages:
    return [{"role": "user", "content": cell}] if isinstance(cell, str) else cell


def _check_ending(row: Row, teacher: TeacherConfig, config: Config) -> None:
    """Refuse a closing reply, after which the teacher would score the response as a second one."""
    if teacher.hint_column or _as_messages(row.content)[-1]["role"] != "assistant":
        return
    own_arguments = ShownColumns(row.where, row.columns, config.data).frame().template_args
    if not (config.data.template_args | own_arguments).get("continue_final_message"):
        raise RollwiseError(
            f"{row.where}: the teacher's prompt ends with an assistant message, which is where "
            "the student's response goes. Remove it, or move its text into a user message"
        )


def _check_room_for_hint(row: Row, teacher: TeacherConfig, chat: Chat) -> None:
    if teacher.hint_column and chat.is_templated(row.content):
        raise RollwiseError(
            f"{row.where}: the prompt has been through a chat template already, so a hint would "
            "land in the assistant's turn. Give the teacher's whole prompt in prompt_column"
        )


def _encode(
    named: Sequence[tuple[str, Row]], chat: Chat, limit: int, vocabulary: int
) -> list[list[int]]:
    """Return the token ids of teachers' rows, each of which comes with its teacher's name."""
    for name, row in named:
        size = sum(len(message["content"]) for message in _as_messages(row.content))
        if size > limit and chat.is_far_over(row, limit):
            raise _too_long(name, row, "far more", limit)
    prompts = encode([row for _, row in named], chat, vocabulary)
    for (name, row), prompt in zip(named, prompts, strict=True):
        if len(prompt.token_ids) > limit:
            raise _too_long(name, row, f"{len(prompt.token_ids):,}", limit)
    return [prompt.token_ids for prompt in prompts]


def _too_long(name: str, row: Row, count: str, limit: int) -> RollwiseError:
    return RollwiseError(
        f"{row.where}: there is room for {limit:,} tokens in the prompt of {name}, and this one "
        f"has {count}. Shorten the cell, or empty it to give the teacher the student's prompt"
    )
