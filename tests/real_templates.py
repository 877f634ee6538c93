"""Published chat templates, from the `trl` package, each on a tokenizer with a token a byte."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

from rollwise.config import DataConfig
from rollwise.data.chat import Chat, Frame
from rollwise.data.templates import call_ends, turn_end
from rollwise.rollout.replies import ReplyParser
from scripted import byte_tokenizer

# What the published tokenizers have a token for. Here all are special, which is the harder case.
MARKERS = re.compile(
    r"<\|[\w\"]+\|>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)
EXTRA_TOKENS = {
    "llama3": ["<|python_tag|>", "<|eom_id|>"],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "gptoss": ["<|constrain|>"],
    "mistral": ["[CALL_ID]"],
}


def template(name):
    if not (package := importlib.util.find_spec("trl")):
        pytest.skip("needs trl, for the chat templates that it ships")
    return (Path(package.origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer_for(text, extra=()):
    special = sorted({*MARKERS.findall(text), *extra, "<s>", "</s>"})
    tokenizer = byte_tokenizer(text, special, eos="</s>")
    tokenizer.bos_token = "<s>"
    return tokenizer


class Model:
    """All that an episode needs of a model, short of its weights."""

    def __init__(self, text, extra=(), parser=None, **template_args):
        self.tokenizer = tokenizer = tokenizer_for(text, extra)
        self.template_args = template_args
        self.chat = Chat(tokenizer, DataConfig(template_args=template_args))
        self.eos_ids = {tokenizer.eos_token_id, turn_end(tokenizer), *call_ends(tokenizer)} - {None}
        self.parser = ReplyParser(self.chat, self.eos_ids, parser)

    def encode(self, text):
        return self.tokenizer(text, add_special_tokens=False).input_ids

    def frame(self, tools):
        return Frame(None, None, tools, self.template_args)

    def served(self, messages, tools, prompts=True):
        """The template's own text for messages that are already in the form that it takes."""
        return self.tokenizer.apply_chat_template(
            messages, tools, tokenize=False, add_generation_prompt=prompts, **self.template_args
        )

    def read(self, text, tools, **options):
        return self.parser.parse(self.encode(text), tools, **options)

    def following(self, history, messages, tools, last):
        """The text that comes after a turn which ends in the text `last`."""
        after = self.encode(last)[-1]
        ids = self.chat.following(history, messages, self.frame(tools), after, self.eos_ids)
        return self.tokenizer.decode(ids)


@functools.cache
def model(name, **template_args):
    extra = next((v for family, v in EXTRA_TOKENS.items() if name.startswith(family)), ())
    return Model(template(name), extra, **template_args)
