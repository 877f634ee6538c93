"""The settings of the prompt files."""

from pathlib import Path
from typing import Any

from pydantic import Field

from rollwise.config.base import Section


class DataConfig(Section):
    train: Path
    """JSONL file of prompts to train on."""
    eval: Path | None = None
    """JSONL file of held-out prompts."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """Longer prompts are dropped and counted."""
    system: str | None = None
    """System message, for prompts that have none."""
    chat: bool = True
    """Send a text prompt as a user message, if the model has a chat template."""
    template_args: dict[str, Any] = Field(default={})
    """Variables for the chat template, such as enable_thinking."""
    teacher_column: str | None = None
    """The column that says which of `teachers` takes a row."""
