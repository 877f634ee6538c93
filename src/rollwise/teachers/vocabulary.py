"""Whether a teacher means what the student means by each token id, and ends a turn alike."""

from collections.abc import Sequence
from typing import Any

import jinja2

from rollwise.engines.vllm.client import Client, ServerError
from rollwise.errors import RollwiseError
from rollwise.tasks import gather

IDS_PER_REQUEST = 8192
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
_TAIL = 3  # a template may write a newline or two after the end of a turn


def compare_tokenizers(name: str, student: Any, teacher: Any) -> None:
    """The teacher may know more ids than the student, but none differently."""
    theirs = {index: token for token, index in teacher.get_vocab().items()}
    for token, index in sorted(student.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(index) != token:
            raise _mismatch(name, index, token, theirs.get(index))


async def compare_with_server(client: Client, model: str, student: Any) -> None:
    """Have the server spell out every id. Whole runs of them show a swap as well as single ones."""

    async def spelling(ids: Sequence[int]) -> Any:
        reply = await client.ask("/detokenize", {"model": model, "tokens": list(ids)})
        if not isinstance(reply, dict) or "prompt" not in reply:
            raise client.error(f"answered /detokenize with {reply!r:.200}", 200)
        return reply["prompt"]

    async def agrees(ids: Sequence[int]) -> bool:
        ours = (student.decode(list(ids), clean_up_tokenization_spaces=c) for c in (False, None))
        return await spelling(ids) in ours

    every = range(len(student))
    runs = [every[start : start + IDS_PER_REQUEST] for start in every[::IDS_PER_REQUEST]]
    for run, same in zip(runs, await gather(map(agrees, runs)), strict=True):
        if not same:
            while len(run) > 1:
                half = len(run) // 2
                run = run[half:] if await agrees(run[:half]) else run[:half]
            raise _mismatch(client.name, run[0], student.decode([run[0]]), await spelling(run))


def turn_end(tokenizer: Any) -> int | None:
    if tokenizer.chat_template:
        try:
            ids = tokenizer.apply_chat_template(CHAT, return_dict=False)
        except jinja2.TemplateError:
            return None
        if (end := _last_special(ids, tokenizer)) is not None:
            return end
    return tokenizer.eos_token_id


async def served_turn_end(client: Client, model: str, student: Any) -> int | None:
    """None if the server has no chat template to show it by."""
    body = {"model": model, "messages": CHAT, "add_generation_prompt": False}
    try:
        return _last_special((await client.post("/tokenize", body))["tokens"], student)
    except (ServerError, LookupError, TypeError):
        return None


def _last_special(ids: Sequence[int], tokenizer: Any) -> int | None:
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return next((index for index in reversed(ids[-_TAIL:]) if index in special), None)


def _mismatch(name: str, index: int, ours: str, theirs: object) -> RollwiseError:
    return RollwiseError(
        f"{name} has another vocabulary than the student: id {index} is {ours!r} to the student "
        f"and {repr(theirs) if theirs else 'nothing'} to it. It scores the student's very token "
        "ids, so both need the same tokenizer"
    )
