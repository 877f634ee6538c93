"""Episodes in which the model says what a script tells it to, with a tokenizer of bytes."""

import asyncio
import contextlib
import inspect
import types

import tokenizers
import transformers

import tiny
from rollwise.data.chat import Chat
from rollwise.data.rows import Row
from rollwise.records import Group, Sample
from rollwise.rollout.endpoint.server import Endpoint
from rollwise.rollout.episodes import EpisodeRunner
from rollwise.rollout.host import Host

CHATML = (
    "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML, special=("<|start|>", "<|end|>"), eos="<|end|>"):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, chat_template=template
    )


class Engine:
    """Says the turns of a list in order, or what a function of the context's text returns."""

    def __init__(self, script, tokenizer):
        turns = None if callable(script) else iter(script)
        self._say = script if callable(script) else lambda _: next(turns)
        self._tokenizer = tokenizer
        self.contexts, self.seeds, self.samplings = [], [], []

    async def generate(self, prompt, samples, sampling):
        for sample in samples:
            self.contexts.append(self._tokenizer.decode(prompt))
            self.seeds.append(sample.seed)
            self.samplings.append(sampling)
            text = self._say(self.contexts[-1])
            ids = self._tokenizer(await text if inspect.isawaitable(text) else text).input_ids
            kept = ids[: sampling.max_tokens]
            sample.extend(kept, [-1.0] * len(kept), 0)
            sample.finish = "stop" if kept == ids else "length"


def play(script, tokenizer, settings, prompt="Add.", columns=None, samples=1):
    """Run one group with the dotted `settings`, and return it with its engine."""
    defaults = {"rollout.max_tokens": 999}
    if any(key.startswith("episode.") for key in settings):
        defaults["episode.workers"] = 0
    config, engine = tiny.config(defaults | settings), Engine(script, tokenizer)
    files = types.SimpleNamespace(
        tokenizer=tokenizer, eos_ids={tokenizer.eos_token_id}, known_ids=len(tokenizer)
    )

    async def run():
        server = Endpoint("127.0.0.1", 0, "m") if config.episode.agent else contextlib.nullcontext()
        async with Host(config) as host, server as endpoint:
            chat = Chat(tokenizer, config.data, host.schemas)
            (rendered,) = chat.render([Row("", prompt, columns or {})])
            group = Group(rendered, [Sample(seed) for seed in range(samples)])
            longest = config.data.max_prompt_tokens
            runner = EpisodeRunner(config, host, endpoint, chat, files, longest)
            await runner.run(engine, group, config.rollout.sampling)
        return group

    return asyncio.run(run()), engine


def said(sample, tokenizer):
    """The text of the tokens that are trained."""
    own = [token for token, mask in zip(sample.token_ids, sample.loss_mask, strict=True) if mask]
    return tokenizer.decode(own)
