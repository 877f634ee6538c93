"""The settings of sampling, for training and for evaluation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from rollwise.config.base import Function, Section, name_of, one_or_more
from rollwise.config.rewards import Reward
from rollwise.records import SamplingParams

AGENT_DEFAULTS = {"max_turns": 100, "keep_reasoning": False}


def _read_tool(tool: Any) -> Any:
    """Bring a schema in OpenAI's form to the bare one. Its parameters may be JSON text."""
    if not isinstance(tool, dict):
        return tool
    if isinstance(tool.get("function"), dict):
        tool = tool["function"] | {key: tool[key] for key in tool if key != "function"}
    if not (isinstance(tool.get("handler"), str) or callable(tool.get("handler"))):
        raise ValueError(
            "a JSON schema needs a handler, which is the function that runs its calls: "
            '{"name": ..., "parameters": ..., "handler": "file.py:function"}'
        )
    if isinstance(tool.get("parameters"), str):
        tool = tool | {"parameters": json.loads(tool["parameters"])}
    return {key: value for key, value in tool.items() if key != "type" and value is not None}


def _written_tool(tool: str | Callable[..., Any] | dict[str, Any]) -> str | dict[str, Any]:
    if not isinstance(tool, dict):
        return name_of(tool)
    written = tool | {"handler": name_of(tool["handler"])}
    if "parameters" in tool:  # as text, since TOML has no null
        written["parameters"] = json.dumps(tool["parameters"])
    return written


# A callable, where to find one, or a JSON schema with its handler.
Tool = Annotated[
    str | Callable[..., Any] | dict[str, Any],
    BeforeValidator(_read_tool),
    PlainSerializer(_written_tool, when_used="json"),
]


class RolloutConfig(Section):
    """The size of a step's batch, and how its responses are sampled."""

    prompts: int = Field(default=32, ge=1)
    """The number of prompts in a step."""
    samples: int = Field(default=8, ge=1)
    """The number of responses to each prompt, which is GRPO's group size."""
    max_tokens: int = Field(default=1024, ge=1)
    """A response's token limit, with all turns and results. 8192 for thinking or an agent."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature."""
    top_k: int = Field(default=0, ge=0)
    """Sample among the k likeliest tokens; 0 means all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: keep the likeliest tokens whose probabilities add up to this."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_more] = ()
    """Stop strings, which end a response and stay part of it."""
    max_lag: int = Field(default=0, ge=0)
    """Asynchronous RL: the most steps that a rollout may be stale. 0 is strictly on-policy."""

    @property
    def sampling(self) -> SamplingParams:
        """The settings that travel with each request and each sample."""
        return SamplingParams(self.max_tokens, self.temperature, self.top_k, self.top_p, self.stop)

    @property
    def prompts_in_flight(self) -> int:
        """The most prompts that are being sampled at once, counting the batches sampled ahead."""
        return self.prompts * (1 + self.max_lag)


class EpisodeConfig(Section):
    """The tools, the environment or the agent of multi-turn episodes, and their limits."""

    tools: Annotated[tuple[Tool, ...], one_or_more] = ()
    """What the model may call: typed functions, classes or JSON schemas."""
    environment: Function | None = None
    """A class with reset and step, which answers each of the model's turns."""
    agent: Function | None = None
    """Your own agent: a function that takes base_url and api_key, and calls the model there."""
    max_turns: int = Field(default=8, ge=1)
    """The most turns that the model may take in an episode. 100 for an agent."""
    timeout: float = Field(default=300.0, gt=0)
    """Seconds that an episode may spend in its tools, environment or agent."""
    max_result_characters: int = Field(default=4000, ge=1)
    """A longer tool result or observation is truncated to this many characters."""
    keep_reasoning: bool = True
    """Keep earlier turns' reasoning even where serving would drop it. False for an agent."""
    parser: Function | None = None
    """Your own function that splits a reply into content, reasoning and tool calls."""
    workers: int | None = Field(default=None, ge=0)
    """The most episodes that run at once, each in a process of its own; 0 uses this process."""
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address on which the agent's endpoint listens."""
    port: int = Field(default=0, ge=0, le=65535)
    """The port of the agent's endpoint; 0 takes a free one."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_agent_defaults(cls, given: Any) -> Any:
        is_agent = isinstance(given, dict) and given.get("agent")
        return AGENT_DEFAULTS | given if is_agent else given

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        changed = self.changed()
        if self.agent:
            if unused := changed & {"tools", "environment", "max_result_characters"}:
                raise ValueError(
                    f"episode.{min(unused)} does not go with episode.agent, "
                    "which runs its own tools"
                )
        elif unused := changed & {"host", "port"}:
            raise ValueError(f"episode.{min(unused)} needs episode.agent")
        elif changed and not self.is_on:
            raise ValueError(f"episode.{min(changed)} needs tools, an environment or an agent")
        return self

    @property
    def is_on(self) -> bool:
        """Whether responses are multi-turn episodes."""
        return bool(self.tools or self.environment or self.agent)


class EvalConfig(Section):
    """When and how the held-out prompts are scored."""

    every: int = Field(default=0, ge=0)
    """Steps between evaluations; 0 means only before and after training."""
    reward: Reward = ()
    """The reward for held-out responses. By default the training reward."""
    samples: int = Field(default=1, ge=1)
    """The number of responses to each prompt, which is the k of avg@k and pass@k."""
    temperature: float | None = Field(default=None, ge=0)
    """By default 0, which is greedy, for one sample, and rollout.temperature for more."""
    pass_reward: float = 1.0
    """The lowest reward with which a response passes, for pass@k."""
    responses: Path | None = None
    """A new JSONL file, to which `rollwise eval` writes every response."""
