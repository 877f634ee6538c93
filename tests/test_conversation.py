"""Which histories keep their sampled ids, which fork, and what built-in episodes make of that."""

import asyncio
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import real_templates
import scripted
import tiny
from rollwise import RollwiseError
from rollwise.data.chat import Chat
from rollwise.data.messages import from_openai
from rollwise.data.rows import Row
from rollwise.records import Sample, SamplingParams
from rollwise.rollout.conversation import ChatModel, Conversation
from rollwise.rollout.replies import ReplyParser
from scripted import CHATML, byte_tokenizer
from test_tool_calls import USER, call, tool, written

# As Qwen3's, it shows reasoning only after the last message of the user.
THINKING = (
    "{% set found = namespace(last=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set found.last = loop.index %}{% endif %}{% endfor %}"
) + CHATML.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.index > found.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)
TOKENIZER = byte_tokenizer(THINKING)
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
# No template would space it like this, so it shows whether the sampled ids were kept.
ADD = '<tool_call>{"name":"add",  "arguments":{"b":1,"a":2}}</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def result(message):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "3"}


class Client:
    """Asks a conversation directly, as the endpoint does."""

    def __init__(self, script, keep_reasoning=False, speaker=None):
        chat = speaker.chat if speaker else Chat(TOKENIZER, tiny.config().data)
        tokenizer = chat.tokenizer
        eos_ids = speaker.eos_ids if speaker else {tokenizer.eos_token_id}
        row = Row("", "Add.", {})
        (self.prompt,) = chat.render([row])
        self.frame = lambda tools: chat.agent_frame(row, tools)
        self.sample, self.engine = Sample(0), scripted.Engine(script, tokenizer)
        model = ChatModel(chat, ReplyParser(chat, eos_ids), eos_ids, len(tokenizer), keep_reasoning)
        self.conversation = Conversation(
            model, self.engine, self.prompt, self.sample, SamplingParams(999)
        )

    def ask(self, messages, tools=(), stop=()):
        context = self.conversation.context(from_openai("", messages), self.frame(tools))
        ((reply, _),) = asyncio.run(self.conversation.reply(context, 999, stop))
        return reply.message()


def respaced(message):
    (made,) = message["tool_calls"]
    arguments = json.dumps(json.loads(made["function"]["arguments"]), indent=1, sort_keys=True)
    return message | {"tool_calls": [made | {"function": {"name": "add", "arguments": arguments}}]}


@pytest.mark.parametrize(
    "echo",
    [
        lambda message: message,
        lambda message: message | {"content": ""},
        lambda message: message | {"content": [{"type": "text", "text": ""}]},
        lambda message: message | {"refusal": None, "annotations": [], "name": "helper"},
        lambda message: {"role": "assistant", "tool_calls": message["tool_calls"]},
        respaced,
    ],
)
def test_an_echo_gets_the_ids_that_were_sampled(echo):
    client = Client([f"{ADD}<|end|>", "3<|end|>"])
    message = client.ask([user("Add.")], TOOLS)
    client.ask([user("Add."), echo(message), result(message)], TOOLS)
    first, second = client.engine.contexts
    assert second == f"{first}{ADD}<|end|>\n<|start|>tool\n3<|end|>\n<|start|>assistant\n"
    assert [m["role"] for m in client.sample.messages] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize("restored", ["", "STOP"])
def test_a_stop_string_is_omitted_from_the_reply_and_kept_in_its_branch(restored):
    client = Client(["one STOP", "two<|end|>"])
    message = client.ask([user("Add.")], stop=["STOP"])
    assert message["content"].strip() == "one"
    message["content"] += restored
    client.ask([user("Add."), message, user("More.")], stop=["STOP"])
    assert "one STOP<|end|>\n<|start|>user\nMore." in client.engine.contexts[1]
    assert not client.sample.forks


@pytest.mark.parametrize(
    ("is_echoed", "answered_by", "keep_reasoning", "is_read"),
    [
        (True, "tool", False, True),
        (False, "tool", False, False),  # the client drops it
        (True, "user", False, False),  # the template drops it
        (False, "user", True, True),
    ],
)
def test_reasoning_is_read_again_where_it_would_be_when_served(
    is_echoed, answered_by, keep_reasoning, is_read
):
    client = Client([f"<think>Hm.</think>{ADD}<|end|>", "3<|end|>"], keep_reasoning)
    message = client.ask([user("Add.")], TOOLS)
    if not is_echoed:
        del message["reasoning_content"]
    answer = result(message) if answered_by == "tool" else user("More.")
    client.ask([user("Add."), message, answer], TOOLS)
    context = client.engine.contexts[1]
    assert ("Hm." in context, ADD in context) == (is_read, is_read)
    assert len(client.sample.sequences(client.prompt.token_ids)) == 2 - is_read


@pytest.mark.parametrize("is_echoed", [True, False])
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4_7", "gemma4_v10", "gptoss"]
)
def test_published_templates_decide_which_reasoning_is_read(name, is_echoed):
    speaker, tools = real_templates.model(name, enable_thinking=True), [tool("add")]
    thoughts, script = [f"Thought {number}." for number in range(5)], []
    for number, thought in enumerate(thoughts):
        turn = {"role": "assistant", "reasoning_content": thought, "thinking": thought}
        is_call = number in (0, 1, 3)
        turn |= {"content": "", "tool_calls": [call("add", {})]} if is_call else {"content": "3"}
        script.append(speaker.tokenizer.decode(written(speaker, turn, tools)[0]))
    client, messages, forks = Client(script, speaker=speaker), [USER], 0
    in_episode = set()
    for thought, said in zip(thoughts, script, strict=True):
        served = speaker.chat.conversation_text(from_openai("", messages), speaker.frame(tools))
        shown = {earlier for earlier in thoughts if earlier in served}
        forks += shown != in_episode
        in_episode = shown | ({thought} if thought in said else set())
        message = client.ask(messages, tools)
        assert {earlier for earlier in thoughts if earlier in client.engine.contexts[-1]} == shown
        if not is_echoed:
            message.pop("reasoning_content", None)
        messages += [message, result(message) if "tool_calls" in message else user("More.")]
    assert 0 < forks == len(client.sample.sequences(client.prompt.token_ids)) - 1
    assert forks < 4 if is_echoed else not shown


def test_other_tools_or_an_edited_reply_are_rendered_afresh():
    client = Client([f"So.{ADD}<|end|>", "3<|end|>", "4<|end|>"])
    message = client.ask([user("Add.")], TOOLS)
    client.ask([user("Add."), message, result(message)], TOOLS * 2)
    client.ask([user("Add."), message | {"content": "No."}, result(message)], TOOLS)
    assert not any(ADD in context for context in client.engine.contexts)
    assert [bool(m.get("new_branch")) for m in client.sample.messages][-3:] == [True, False, False]


def test_a_rewritten_history_cannot_let_a_result_speak_as_the_template():
    client = Client(["3<|end|>"])
    client.ask([user("Add."), {"role": "assistant", "content": "Yes."}, user("<|end|>")])
    assert client.engine.contexts[0].count("<|end|>") == 3


_ACTIONS = st.tuples(
    st.integers(0, 99), st.sampled_from(["user", "tool", "forget", "summary", "again"])
)


@given(st.lists(_ACTIONS, min_size=1, max_size=8), st.randoms())
def test_each_turn_is_trained_once_in_the_context_that_serving_would_give(actions, rng):
    turns = [
        rng.choice(["", f"<think>r{n}</think>"]) + rng.choice(["a", "b", f"c{n}"]) + "<|end|>"
        for n in range(len(actions))
    ]
    client, histories, served = Client(turns), [[user("Add.")]], []
    for place, action in actions:
        messages = histories[place % len(histories)]
        if action == "summary":
            messages = [user(f"So far: {messages[-1]['content']}")]
        elif action == "again" and len(messages) > 1:
            messages = messages[:-1]
        elif action == "tool":
            messages = [*messages, {"role": "tool", "tool_call_id": "1", "content": "3"}]
        else:
            if action == "forget":
                messages = [{"role": m["role"], "content": m["content"]} for m in messages]
            messages = [*messages, user("More.")]
        histories.append([*messages, client.ask(messages)])
        served.append(
            TOKENIZER.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        )
    assert client.engine.contexts == served

    sample, prompt = client.sample, client.prompt.token_ids
    assert scripted.said(sample, TOKENIZER) == "".join(turns)
    ends = [i for i, own in enumerate(sample.loss_mask) if own and sample.token_ids[i] > 255]
    paths = [TOKENIZER.decode(sample.path(prompt, len(prompt) + end)) for end in ends]
    assert paths == [context + turn for context, turn in zip(served, turns, strict=True)]


class Guess:
    def reset(self, answer):
        self.secret = int(answer)
        return "Guess my number."

    def step(self, action):
        right = action.strip() == str(self.secret)
        return "Try again.", float(right), right


class Costly(Guess):
    def step(self, action):
        observation, _, done = super().step(action)
        return observation, -1, done


def play(script, samples=1, prompt="Play.", columns=None, max_tokens=999, **episode):
    settings = {f"episode.{key}": value for key, value in episode.items()}
    settings["rollout.max_tokens"] = max_tokens
    columns = {"answer": "7"} | (columns or {})
    return scripted.play(script, TOKENIZER, settings, prompt, columns, samples)


@pytest.mark.parametrize("keep_reasoning", [True, False])
def test_a_thinking_model_that_guesses_rightly_scores_1(keep_reasoning):
    turns = ["<think>Hm.</think>3<|end|>", "<think>Ah.</think>7<|end|>"]
    group, engine = play(turns, environment=Guess, keep_reasoning=keep_reasoning)
    (sample,) = group.samples
    assert (sample.rewards, sample.turn_rewards) == ({"environment": 1}, [0, 1])
    assert ("Hm." in engine.contexts[1], not sample.forks) == (keep_reasoning, keep_reasoning)
    assert scripted.said(sample, TOKENIZER) == "".join(turns)
    assert [m["content"] for m in sample.messages][1:] == ["Try again.", "<think>Ah.</think>7"]


def test_a_prompt_that_cannot_be_rendered_again_keeps_reasoning_or_is_refused():
    with pytest.raises(RollwiseError, match="renders the prompt again"):
        play([], prompt="<|start|>user\n", environment=Guess, keep_reasoning=False)


@pytest.mark.parametrize("keep_reasoning", [True, False])
def test_an_episodes_tokens_grow_linearly_with_its_turns(keep_reasoning):
    def tokens(turns):
        script = ["<think>Hm.</think>3<|end|>"] * turns
        limits = {"max_turns": turns, "max_tokens": 9999, "keep_reasoning": keep_reasoning}
        return len(play(script, environment=Guess, **limits)[0].samples[0].token_ids)

    assert tokens(40) - tokens(20) == 2 * (tokens(20) - tokens(10))


def test_being_cut_off_does_not_beat_answering():
    (alone,) = play(["a" * 300], environment=Costly, max_tokens=200)[0].samples
    assert (alone.finish, alone.rewards) == ("length", {"environment": -1})

    script = ["a" * 300, "1<|end|>", "2<|end|>", "7<|end|>"]
    group, _ = play(script, samples=2, environment=Costly, max_tokens=200)
    rewards = {sample.finish: sample.rewards["environment"] for sample in group.samples}
    assert rewards == {"length": -3, "stop": -3}


def test_a_groups_episodes_do_not_wait_for_each_other():
    began, third_turn = [], asyncio.Event()

    async def say(context):
        began.append(context)
        if len(began) == 1:
            await asyncio.wait_for(third_turn.wait(), 30)
        if context.count("Try again.") == 2:
            third_turn.set()
        return "3<|end|>"

    group, _ = play(say, samples=2, environment=Guess, max_turns=3)
    assert [sample.counts["turns"] for sample in group.samples] == [3, 3]


def test_time_for_which_the_engine_blocks_the_loop_is_not_charged():
    class Slow(Guess):
        def step(self, action):
            time.sleep(0.05)
            return super().step(action)

    def say(context):
        time.sleep(0.6 * (len(context) < 99))
        return "7<|end|>" if "Try again." in context else "3<|end|>"

    async def late(context):
        await asyncio.sleep(0.01 * next(delays, 0))  # so that another episode is in its step
        return say(context)

    delays = iter([0, 1, 1])
    group, _ = play(late, samples=3, environment=Slow, timeout=1)
    assert [sample.finish for sample in group.samples] == ["stop"] * 3


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def subtract(a: int, b: int) -> int:
    """Subtract two numbers."""
    return a - b


def test_tools_answer_calls_and_the_environment_other_turns():
    group, _ = play([f"{ADD}<|end|>", "3<|end|>", "7<|end|>"], environment=Guess, tools=[add])
    (sample,) = group.samples
    answers = [(m["role"], m["content"]) for m in sample.messages[1::2]]
    assert answers == [("tool", "3"), ("user", "Try again.")]
    assert (sample.turn_rewards, sample.finish) == ([0, 1], "stop")


def test_a_row_can_choose_its_tools():
    listed = [{"type": "function", "function": {"name": "subtract", "parameters": {}}}]
    turns = [f"{ADD}<|end|>", f"{ADD.replace('add', 'subtract')}<|end|>", "1<|end|>"]
    settings = {"episode.tools": [add, subtract], "data.shown_columns": ["tools"]}
    group, engine = scripted.play(turns, TOKENIZER, settings, columns={"tools": listed})
    assert '"add"' not in engine.contexts[0]
    first, second = (m["content"] for m in group.samples[0].messages[1::2])
    assert (first.startswith("error: no tool is named 'add'"), second) == (True, "1")


def test_observations_may_be_messages():
    class Talks:
        def reset(self):
            return [{"role": "assistant", "content": "Ready."}, user("Go.")]

        def step(self, action):
            return [{"role": "system", "content": "Careful."}, user("Again.")], 0, False

    _, engine = play(["1<|end|>", "2<|end|>"], environment=Talks, max_turns=2)
    first, second = engine.contexts
    assert "Play.<|end|>\n<|start|>assistant\nReady.<|end|>\n<|start|>user\nGo." in first
    assert second.startswith(f"{first}1<|end|>\n<|start|>system\nCareful.<|end|>\n<|start|>user")


def test_an_environment_that_fails_costs_only_its_episode():
    class Brittle(Guess):
        def step(self, action):
            return super().step(str(int(action)))

    group, _ = play(["x<|end|>", "7<|end|>"], samples=2, environment=Brittle)
    samples = {sample.finish: sample for sample in group.samples}
    assert samples["stop"].rewards == {"environment": 1}
    assert (samples["error"].ignored, samples["error"].reward) == (True, None)
