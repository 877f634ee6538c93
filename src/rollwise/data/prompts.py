"""Rows to token ids, through the chat template."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
import numpy as np

from rollwise.config import DataConfig
from rollwise.data.rows import Row
from rollwise.errors import RollwiseError
from rollwise.records import Prompt

ROWS_PER_CALL = 1024


class PromptSet(Sequence[Prompt]):
    """The rows that fit `max_prompt_tokens`, with their token ids stored compactly."""

    def __init__(self, rows: Sequence[Row], tokenizer: Any, config: DataConfig) -> None:
        encoded = zip(rows, _encode(rows, tokenizer, config), strict=True)
        self._kept = [(row, ids) for row, ids in encoded if len(ids) <= config.max_prompt_tokens]
        if not self._kept:
            raise RollwiseError(
                f"every prompt from {rows[0].where} on is longer than "
                f"data.max_prompt_tokens ({config.max_prompt_tokens})"
            )
        self.dropped = len(rows) - len(self._kept)
        self.longest = max(len(ids) for _, ids in self._kept)

    def check_ids(self, vocabulary: int) -> None:
        """A tokenizer can have more ids than its model, and one of those would kill an engine."""
        for row, ids in self._kept:
            if ids.max() >= vocabulary:
                raise RollwiseError(
                    f"{row.where}: the prompt has the token id {ids.max()}, and the model has "
                    f"only {vocabulary} ids"
                )

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: Any) -> Any:
        row, ids = self._kept[index]
        return Prompt(row.content, ids.tolist(), row.columns)

    def fingerprint(self) -> str:
        """Changes when a prompt or an answer does, but not with how the file is saved."""
        digest = hashlib.sha256()
        for row, ids in self._kept:
            digest.update(ids.tobytes() + ascii(row.columns.get("answer")).encode())
        return digest.hexdigest()


def _encode(rows: Sequence[Row], tokenizer: Any, config: DataConfig) -> Iterator[np.ndarray]:
    # Templates may or may not write the BOS token, so it is added here, and only if missing.
    bos = tokenizer.bos_token_id
    uses_bos = bos is not None and tokenizer("a").input_ids[:1] == [bos]
    markers = tuple(
        token.content for token in tokenizer.added_tokens_decoder.values() if token.special
    )
    for start in range(0, len(rows), ROWS_PER_CALL):
        chunk = rows[start : start + ROWS_PER_CALL]
        texts = [_render(row, tokenizer, config, markers) for row in chunk]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        for row, ids in zip(chunk, encoded, strict=True):
            if not ids:
                raise RollwiseError(f"{row.where}: the prompt has no tokens")
            yield np.array([bos, *ids] if uses_bos and ids[0] != bos else ids, np.int32)


def _render(row: Row, tokenizer: Any, config: DataConfig, markers: tuple[str, ...]) -> str:
    text = _apply_template(row, tokenizer, config, markers)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RollwiseError(f"{row.where}: the prompt holds half of a surrogate pair") from None
    return text


def _apply_template(row: Row, tokenizer: Any, config: DataConfig, markers: tuple[str, ...]) -> str:
    messages = row.content
    if isinstance(messages, str):
        # Text that opens with a special token has been through a template already.
        if not (config.chat and tokenizer.chat_template) or messages.startswith(markers):
            return f"{config.system}\n\n{messages}" if config.system else messages
        messages = [{"role": "user", "content": messages}]
    if not tokenizer.chat_template:
        raise RollwiseError(
            f"{row.where}: the prompt is a list of messages, but the model has no chat template"
        )
    if config.system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": config.system}, *messages]
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **config.template_args
        )
    except jinja2.TemplateError as error:
        raise RollwiseError(f"{row.where}: the chat template refused it: {error}") from None
