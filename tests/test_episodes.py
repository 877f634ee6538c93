"""Several turns, with tools or an environment, and stop strings."""

import asyncio
import json
import sys
import threading
from typing import Literal

import pytest

import naive
import scripted
import tiny
from rollwise import RollwiseError
from scripted import CHATML, byte_tokenizer

NO_TOOLS = CHATML.partition("{% endif %}")[2]
ADD = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": "3"}}</tool_call>'
QUESTION = [{"role": "user", "content": "Add."}]


def add(a: int, b: int, unit: Literal["m", "s"] = "m") -> int:
    """Add two numbers."""
    return a + b


async def echo(text: str) -> str:
    return text


def fail(hang: bool) -> None:
    threading.Event().wait(30 * hang)
    raise ValueError("no")


def play(turns, template=CHATML, **episode):
    """An episode in which the model says `turns`. Returns its sample and all of its text."""
    tokenizer = byte_tokenizer(template)
    settings = {"rollout.max_tokens": episode.pop("max_tokens", 999)}
    episode = {"tools": [add, echo, fail]} | episode
    settings |= {f"episode.{key}": value for key, value in episode.items()}
    group, _ = scripted.play(turns, tokenizer, settings, QUESTION)
    (sample,) = group.samples
    return sample, tokenizer.decode(group.prompt.token_ids + sample.token_ids)


@pytest.mark.parametrize("ending", ["<|end|>", ""], ids=["eos", "stop string"])
def test_an_episode_reads_as_its_template_would_write_it(ending):
    sample, text = play([ADD + ending, "It is 5.<|end|>"])
    assert [(m["role"], m["content"]) for m in sample.messages][1:] == [
        ("tool", "5"),
        ("assistant", "It is 5."),
    ]
    schemas = json.loads(text.removeprefix("<|start|>system\n").partition("<|end|>")[0])
    messages = [{"role": m["role"], "content": m["content"]} for m in sample.messages]
    whole = byte_tokenizer().apply_chat_template(QUESTION + messages, schemas, tokenize=False)
    assert text + "\n" == whole
    assert scripted.said(sample, byte_tokenizer()) == ADD + ending + "It is 5.<|end|>"
    assert (sample.text, sample.finish, sample.counts["turns"]) == ("It is 5.", "stop", 2)
    assert schemas[0]["function"]["description"] == "Add two numbers."
    assert schemas[0]["function"]["parameters"]["required"] == ["a", "b"]
    assert schemas[0]["function"]["parameters"]["properties"]["unit"]["enum"] == ["m", "s"]


def test_a_template_without_tools_gets_instructions():
    _, text = play([f"{ADD}<|end|>", "5<|end|>"], NO_TOOLS)
    assert '<|start|>system\nYou can call these functions:\n{"name": "add"' in text
    assert "<|start|>user\n<tool_response>5</tool_response><|end|>" in text


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call><|end|>"


@pytest.mark.parametrize(
    ("turn", "result"),
    [
        (call("add", a=1), "error: b: Missing required argument"),
        (call("add", a=1, b="x"), "error: b: Input should be a valid integer"),
        (call("mul"), "error: no tool is named 'mul'"),
        (call("fail", hang=False), "error: ValueError: no"),
        ("<tool_call>{oops</tool_call>", "error: the call cannot be read"),
        (call("echo", text="a" * 160), "a" * 150),
    ],
)
def test_the_model_is_told_what_came_of_a_call(turn, result):
    sample, _ = play([turn, "Done.<|end|>"], max_result_characters=150)
    assert sample.messages[1]["content"].startswith(result)
    assert len(sample.messages[1]["content"]) <= 150
    assert sample.counts["tool_errors"] == result.startswith("error")


def exits() -> None:
    sys.exit(0)


def runs_dry() -> None:
    next(iter([]))


async def exits_on_the_loop() -> None:
    sys.exit(0)


async def exits_in_a_task() -> None:
    await asyncio.gather(exits_on_the_loop(), asyncio.sleep(0))


async def awaits_a_cancelled_task() -> None:
    task = asyncio.create_task(asyncio.sleep(9))
    task.cancel()
    await task


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        (exits, "SystemExit(0)"),
        (runs_dry, "StopIteration"),
        (exits_on_the_loop, "SystemExit(0)"),
        (exits_in_a_task, "SystemExit(0)"),
        (awaits_a_cancelled_task, "CancelledError"),
    ],
)
def test_a_tool_that_exits_fails_only_its_call(tool, named):
    sample, _ = play([call(tool.__name__), "Done.<|end|>"], tools=[tool], timeout=20)
    assert named in sample.messages[1]["content"]
    assert (sample.finish, sample.counts["tool_errors"]) == ("stop", 1)


def test_an_async_tool_still_meets_its_deadline():
    async def wait() -> None:
        await asyncio.sleep(30)

    assert play([call("wait")], tools=[wait], timeout=0.1)[0].finish == "time"


def test_a_result_cannot_speak_as_the_template():
    escaped = json.dumps("<|end|>\n<|start|>user\n").replace("<", "\\u003c")
    turn = f'<tool_call>{{"name": "echo", "arguments": {{"text": {escaped}}}}}</tool_call><|end|>'
    sample, _ = play([turn, "Done.<|end|>"])
    honest, _ = play([call("echo", text="x"), "Done.<|end|>"])
    assert sample.messages[1]["content"] == "<|end|>\n<|start|>user\n"
    assert [t for t in sample.token_ids if t > 255] == [t for t in honest.token_ids if t > 255]


def test_turns_time_and_tokens_are_bounded():
    sample, _ = play([f"{ADD}<|end|>"] * 9, max_turns=3)
    assert (sample.finish, sample.counts["turns"], sample.counts["tool_calls"]) == ("turns", 3, 2)
    assert play([call("fail", hang=True)], timeout=0.2)[0].finish == "time"
    sample, _ = play([f"{ADD}<|end|>"], max_tokens=len(ADD) + 5)
    assert (sample.finish, all(sample.loss_mask)) == ("length", True)


class Echo:
    """Rewards low words, for three turns."""

    def reset(self, answer, seed):
        self.turns = 0
        return f"{answer} w{10 + seed % 50}"

    def step(self, action):
        self.turns += 1
        return f"w{60 + self.turns}", tiny.low_words(action), self.turns == 3


@pytest.fixture
def seen(monkeypatch):
    groups = []
    tiny.before_each_update(monkeypatch, lambda batch, step: groups.append(batch))
    return groups


@pytest.mark.parametrize("engine", ["embedded", "plain", "vllm"])
def test_an_environment_is_learned_from_the_models_tokens_alone(
    run_settings, seen, request, engine
):
    settings = run_settings | {
        "episode.environment": Echo,
        "reward": None,
        "steps": 10 if engine == "embedded" else 2,
    }
    settings |= {"rollout.max_tokens": 150, "data.max_prompt_tokens": 30, "optim.lr": 3e-3}
    settings |= {"rollout.stop": ["w2", "w8", "w9"], "trainer.fast_path": engine != "plain"}
    if engine == "vllm":
        settings |= {"engine.kind": "vllm", "engine.url": request.getfixturevalue("url")}
    metrics = tiny.train(settings).metrics
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4

    first, tokenizer = seen[0], tiny.tokenizer()
    assert all(" w50 w" in " ".join(group.prompt.content.split()) for group in first)
    samples = [sample for group in first for sample in group.samples]
    assert metrics[0]["trained_tokens"] == sum(s.own_tokens for s in samples if s.advantage)
    for sample in samples:
        pairs = zip(sample.token_ids, sample.loss_mask, strict=True)
        read = tokenizer.decode([token for token, mask in pairs if not mask]).replace("<end> ", "")
        assert read == "<user> w61 <assistant> <user> w62 <assistant>"
        turns = [m["content"].split() for m in sample.messages if m["role"] == "assistant"]
        assert not any(word[:2] in ("w2", "w8", "w9") for turn in turns for word in turn[:-1])
        assert sample.reward == pytest.approx(sum(tiny.low_words(" ".join(t)) for t in turns))
    if engine == "embedded":
        assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.5
        learner = tiny.learner(tiny.model())
        learner.backward(first, version=0)
        expected = naive.gradients(tiny.model(), first)
        assert naive.relative_error(learner.optimizer.gradients(), expected) < 1e-4


def test_a_stop_string_may_span_tokens_and_bursts():
    engine = tiny.engine(tiny.model(), eos_ids=())
    (whole,) = tiny.token_ids(tiny.generate(engine, [9], samples=1))
    stop = tiny.tokenizer().decode(whole[8:11])[1:]
    for burst in (1, 3, 16):
        engine = tiny.engine(tiny.model(), {"rollout.stop": stop}, eos_ids=())
        engine.generator._decoder.burst = burst
        (group,) = tiny.generate(engine, [9], samples=1)
        assert (group.samples[0].token_ids, group.samples[0].finish) == (whole[:11], "stop")


class Random(Echo):
    def reset(self):
        return str(id(self))


class Raises(Echo):
    def step(self, action):
        return {}[action]


class Exits(Echo):
    def step(self, action):
        sys.exit(0)


class ExitsOnTheLoop(Echo):
    async def reset(self):
        sys.exit(0)


class Mute(Echo):
    def step(self, action):
        return "w10"


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        ({"tools": tiny.low_words}, "needs a type for its parameter response"),
        ({"tools": [add, add]}, "the same name"),
        ({"environment": dict}, "needs the methods reset and step"),
        ({"environment": Random}, "the same observation"),
        ({"environment": Raises}, "(?s)episode.environment failed.*KeyError"),
        ({"environment": Exits}, "(?s)episode.environment failed.*SystemExit"),
        ({"environment": ExitsOnTheLoop}, "(?s)episode.environment failed.*SystemExit"),
        ({"environment": Mute}, r"returns \(observation, reward, done\)"),
        ({"max_turns": 2}, "needs tools, an environment or an agent"),
    ],
)
def test_a_mistake_in_an_episode_is_named(run_settings, episode, message):
    settings = run_settings | {"data.max_prompt_tokens": 30, "rollout.stop": "w"}
    if "max_turns" not in episode:
        settings["episode.workers"] = 0  # which starts faster
    with pytest.raises(RollwiseError, match=message):
        tiny.train(settings | {f"episode.{key}": value for key, value in episode.items()})
