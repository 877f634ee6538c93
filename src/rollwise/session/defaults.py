"""Defaults that depend on the run: on its model, on LoRA, and on what it began with."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rollwise.config import Config
from rollwise.rollout.inputs import Inputs
from rollwise.rollout.prompts import Prompts
from rollwise.utils.log import log
from rollwise.utils.reasoning import thinks

if TYPE_CHECKING:
    from rollwise.model.loading import ModelFiles

LORA_LR = 1e-5
THINKING_TOKENS = 8192


def fill_in(config: Config, files: "ModelFiles", inputs: Inputs) -> tuple[Config, dict[str, Any]]:
    """Return `config` with values for the settings that were not given, and those values."""
    chosen: dict[str, Any] = {}
    if not is_given(config, "optim.lr"):
        chosen["optim.lr"] = LORA_LR if config.lora else config.optim.lr
    if not is_given(config, "rollout.max_tokens"):
        chosen["rollout.max_tokens"] = config.rollout.max_tokens
        is_agent = bool(config.episode.agent)
        if is_agent or (config.data.chat and thinks(files.tokenizer, config.data.template_args)):
            tokens = chosen["rollout.max_tokens"] = _room_to_think(config, files, inputs)
            reason = (
                "An agent takes many turns" if is_agent else "This model thinks before it answers"
            )
            log.info(
                f"{reason}, so rollout.max_tokens is {tokens:,}"
                + (", which is all that its context leaves." if tokens < THINKING_TOKENS else ".")
            )
    return with_defaults(config, chosen), chosen


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """Return `config` with those of `defaults` that it does not set itself."""
    for key, value in defaults.items():
        if not is_given(config, key):
            section, name = key.split(".")
            changed = getattr(config, section).model_copy(update={name: value})
            config = config.model_copy(update={section: changed})
    return config


def is_given(config: Config, key: str) -> bool:
    """Return whether the setting `section.name` was set, even if to its default."""
    section, name = key.split(".")
    return name in getattr(config, section).model_fields_set


def _room_to_think(config: Config, files: "ModelFiles", inputs: Inputs) -> int:
    context, longest = files.context_length, config.data.max_prompt_tokens
    if context is None or longest + THINKING_TOKENS <= context:
        return THINKING_TOKENS
    if inputs.train or inputs.held_out:
        shortest_responses = with_defaults(config, {"rollout.max_tokens": 1})
        longest = Prompts(shortest_responses, inputs, files).longest
    else:
        longest = min(longest, context // 2)
    return min(THINKING_TOKENS, context - longest)
