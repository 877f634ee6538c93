"""The requests, responses and errors of OpenAI's Chat Completions API."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field, PositiveInt

from rollwise.records import SamplingParams

MAX_STOP_STRINGS = 16
StopString = Annotated[str, Field(max_length=1000)]

# Parameters that would change what a reply can be, with the values at which they do nothing.
UNSUPPORTED: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "tool_choice": ["auto", "none"],
    "functions": [[]],
    "function_call": ["none"],
    "logprobs": [False],
    "top_logprobs": [0],
    "modalities": [["text"]],
    "audio": [],
    "web_search_options": [],
    # The rest are vLLM's.
    "structured_outputs": [],
    "guided_json": [],
    "guided_regex": [],
    "guided_choice": [],
    "guided_grammar": [],
    "allowed_token_ids": [],
    "bad_words": [[]],
    "stop_token_ids": [[]],
    "min_tokens": [0],
    "ignore_eos": [False],
    "continue_final_message": [False],
    "add_generation_prompt": [True],
    "chat_template": [],
}


class ApiError(Exception):
    """A request's failure, with the status and the code that OpenAI's clients expect."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        """Return the body of the response."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


class _Function(pydantic.BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: _Function


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class ChatRequest(pydantic.BaseModel):
    """The body of a request. Parameters that are not named here are in `model_extra`."""

    model_config = pydantic.ConfigDict(extra="allow")

    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    n: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] | StopString | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: str) -> "ChatRequest":
        """Parse a body, or raise an `ApiError` that names what is wrong or unsupported in it."""
        try:
            request = cls.model_validate_json(body)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            param = ".".join(map(str, fault["loc"])) or None
            raise ApiError(f"{param or 'the body'}: {fault['msg']}", param=param) from None
        for name, harmless in UNSUPPORTED.items():
            if getattr(request, name, None) not in [None, *harmless]:
                advice = f"set it to {json.dumps(harmless[0])}" if harmless else "leave it out"
                raise ApiError(
                    f"Rollwise cannot honour this {name}, since it trains on replies that the "
                    f"model samples freely; {advice}",
                    code="unsupported_parameter",
                    param=name,
                )
        return request

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The schemas of the tools that the model may call."""
        tools = [] if self.tool_choice == "none" else self.tools or []
        return [tool.model_dump(exclude_none=True) for tool in tools]

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """The stop strings, which a reply omits."""
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    def overruled(self, sampling: SamplingParams) -> list[str]:
        """Return the names of the parameters that ask for other sampling than `sampling`."""
        in_force = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": 0,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "repetition_penalty": 1,
            "seed": None,
            "reasoning_effort": None,
        }
        asked = self.model_extra or {}
        return [name for name, value in in_force.items() if asked.get(name) not in (None, value)]


class Choice(NamedTuple):
    """One reply to a request."""

    message: dict[str, Any]
    is_cut_off: bool
    tokens: int


def completion(
    request: ChatRequest, choices: Sequence[Choice], prompt_tokens: int
) -> dict[str, Any]:
    """Return the body of the response to a request that does not stream."""
    listed = []
    for index, choice in enumerate(choices):
        message = dict(choice.message)
        if "reasoning_content" in message:  # servers differ in its name, and so do clients
            message["reasoning"] = message["reasoning_content"]
        reason = "tool_calls" if "tool_calls" in message else "stop"
        if "tool_calls" in message and request.parallel_tool_calls is False:
            message["tool_calls"] = message["tool_calls"][:1]
        reason = "length" if choice.is_cut_off else reason
        listed.append(
            {"index": index, "message": message, "logprobs": None, "finish_reason": reason}
        )
    sampled = sum(choice.tokens for choice in choices)
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or "",
        "choices": listed,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": prompt_tokens + sampled,
        },
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """Yield a finished completion as the server-sent events of a stream."""
    shared = {name: whole[name] for name in ("id", "created", "model")}

    def event(**fields: Any) -> str:
        return f"data: {json.dumps(shared | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    for choice in whole["choices"]:
        delta, index = dict(choice["message"]), choice["index"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": place} for place, call in enumerate(calls)]
        yield event(choices=[{"index": index, "delta": delta, "finish_reason": None}])
        yield event(
            choices=[{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]
        )
    if request.stream_options and request.stream_options.include_usage:
        yield event(choices=[], usage=whole["usage"])
    yield "data: [DONE]\n\n"
