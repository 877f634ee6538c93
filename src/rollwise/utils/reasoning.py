"""Telling a model's reasoning from its final answer."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Each tag that opens reasoning, with the tag that closes it.
TAGS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM, SmolLM3, Nemotron and most others
    "[THINK]": "[/THINK]",  # Magistral
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<thought>": "</thought>",  # EXAONE Deep
    "◁think▷": "◁/think▷",  # Kimi-VL
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
    "<|channel>thought": "<channel|>",  # Gemma 4
    # In gpt-oss's Harmony format, only the channel named `final` holds the answer.
    "<|channel|>analysis": "<|channel|>final",
    "<|channel|>commentary": "<|channel|>final",
}
ANY_TAG = re.compile("|".join(map(re.escape, [*TAGS, *TAGS.values()])))
HARMONY_TOKENS = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
# The rest of a Harmony message's header, and what stands between two messages.
_HARMONY_FRAME = re.compile(
    r" ?<\|constrain\|>\w{0,20}|<\|message\|>|<\|end\|>|<\|start\|>(?:assistant)?"
)
_THINKING_OFF = {"enable_thinking": False, "thinking": False}


class Parts(NamedTuple):
    """A response's reasoning and its final answer, both without the tags."""

    reasoning: str
    final: str


def split(response: str, opened: str = "") -> Parts:
    """Split a response where its reasoning last closes. `opened` is a tag left open before it.

    All that comes earlier is reasoning, so a response has one answer however many blocks it has.
    If a block is still open at the end, there is no answer.
    """
    text = opened + response
    tags = list(ANY_TAG.finditer(text))
    if not tags:
        return Parts("", response)
    end = len(text) if unclosed_tag(text) else tags[-1].end()
    return Parts(_without_tags(text[:end]), _without_tags(text[end:]))


def final_part(response: str, final: str | None = None) -> str | None:
    """Return the text to grade, or None for a response that is all reasoning.

    `final` is the response's final part, if the caller has it. The response alone does not show
    whether its prompt opened the reasoning.
    """
    final = split(response).final if final is None else final
    return None if response and not final else final


def unclosed_tag(text: str) -> str:
    """Return the tag of a block that `text` opens and does not close, or else an empty string."""
    opened = ""
    for tag in ANY_TAG.findall(text):
        if not opened and tag in TAGS:
            opened = tag
        elif opened and tag == TAGS[opened]:
            opened = ""
    return opened


def trailing_tag(prompt: str) -> str:
    """Return the opening tag that a prompt ends in, or else an empty string.

    A tag further up does not count, since instructions often mention one.
    """
    ending = prompt.rstrip().removesuffix("<|message|>").removesuffix("<seed:cot_budget_reflect>")
    return next((tag for tag in TAGS if ending.endswith(tag)), "")


def thinks(tokenizer: Any, template_args: Mapping[str, Any]) -> bool:
    """Tell whether a model reasons before it answers, going by its chat template."""
    if not tokenizer.chat_template:
        return False
    prompt = _greeting(tokenizer, template_args)
    if _ends_closed(prompt):
        return False
    # The template opens the block, asks for one in its system prompt, or is Gemma 4's, switched on.
    if any(tag in prompt for tag in [*TAGS, "<|think|>"]):
        return True
    # A template that can close the block in advance is for a model that otherwise opens one.
    if _ends_closed(_greeting(tokenizer, {**template_args, **_THINKING_OFF})):
        return True
    template = str(tokenizer.chat_template)
    # Some of DeepSeek-R1's templates only cut the reasoning out of earlier turns.
    only_cuts = "</think>" in template and "<think>" not in template
    return only_cuts or "<|channel|>analysis" in template or "<seed:think>" in template


class ResponseDecoder:
    """Decodes token ids without special tokens, other than `kept` and the reasoning tags."""

    def __init__(self, tokenizer: Any, kept: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        tokens = [*TAGS, *TAGS.values(), "<|channel>", *kept]
        if "<|channel|>" in vocabulary:  # other families have an <|end|> too
            tokens += HARMONY_TOKENS
        known = {vocabulary[token]: token for token in tokens if token in vocabulary}
        self._special = {i: token for i, token in known.items() if not self._plain([i])}

    def decode(self, token_ids: Sequence[int]) -> str:
        """Return the text that rewards see."""
        pieces = []
        for are_tags, run in itertools.groupby(token_ids, self._special.__contains__):
            ids = list(run)
            pieces += [self._special[i] for i in ids] if are_tags else [self._plain(ids)]
        return "".join(pieces)

    def _plain(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def _without_tags(text: str) -> str:
    if "<|message|>" in text:
        text = _HARMONY_FRAME.sub("", text)
    pieces = (piece.strip() for piece in ANY_TAG.split(text))
    return "\n".join(piece for piece in pieces if piece)


def _ends_closed(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(TAGS.values()))


def _greeting(tokenizer: Any, template_args: Mapping[str, Any]) -> str:
    import jinja2  # reward workers need this module, but not templates

    messages = [{"role": "user", "content": "Hello"}]
    # The greeting has no assistant message to continue.
    arguments = {**template_args, "continue_final_message": False}
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **arguments
        )
    except (jinja2.TemplateError, TypeError, ValueError):
        return ""  # if it refuses the real prompts too, that is reported with their rows
