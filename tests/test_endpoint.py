"""The endpoint, as an agent's OpenAI client meets it. The model follows a script."""

import asyncio
import concurrent.futures
import json
import socket
import threading
import time
from urllib.parse import urlsplit

import openai
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

import scripted
import tiny
from rollwise import RollwiseError
from rollwise.rollout.endpoint.server import MAX_REQUEST_BYTES, Endpoint
from scripted import byte_tokenizer

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
ADD = '<tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def yes(context):
    return "Yes.<|end|>"


def play(agent, script=yes, samples=1, **dotted):
    settings = {"episode.agent": agent} | {k.replace("__", "."): v for k, v in dotted.items()}
    return scripted.play(script, TOKENIZER, settings, samples=samples)


def with_client(use, script=yes, **dotted):
    """Run `use(client)` as an agent that must not fail, and return its sample and the engine."""

    def agent(base_url, api_key):
        with openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            use(client)

    group, engine = play(agent, script, **dotted)
    assert not group.samples[0].failure, group.samples[0].failure
    return group.samples[0], engine


def ask(client, messages=HELLO, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def refusal(client, messages=HELLO, **options):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(client, messages, **options)
    return caught.value


def post(client, body, **headers):
    headers["Authorization"] = f"Bearer {client.api_key}"
    return requests.post(f"{client.base_url}chat/completions", body, headers=headers, timeout=60)


@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_has_its_content_reasoning_calls_and_usage(streams):
    turn = f"<think>Hm.</think>So.{ADD}<|end|>"

    def use(client):
        if streams:
            options = {"messages": HELLO, "tools": TOOLS, "stream_options": {"include_usage": True}}
            with client.chat.completions.stream(model="any", **options) as stream:
                response = stream.get_final_completion()
        else:
            response = ask(client, tools=TOOLS)
        (choice,) = response.choices
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.message.reasoning_content) == ("So.", "Hm.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2})
        assert choice.finish_reason == "tool_calls"
        assert response.usage.completion_tokens == len(TOKENIZER(turn).input_ids)
        result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
        later = ask(client, [*HELLO, choice.message, result], tools=TOOLS)
        assert later.usage.prompt_tokens > response.usage.prompt_tokens
        assert [model.id for model in client.models.list()] == ["m"]

    sample, _ = with_client(use, [turn, "2<|end|>"])
    assert scripted.said(sample, TOKENIZER) == turn + "2<|end|>"
    assert (sample.text, sample.finish, sample.counts["tool_calls"]) == ("2", "stop", 1)


def test_the_runs_sampling_holds_and_a_lower_limit_and_stop_strings_are_honoured(monkeypatch):
    notices = []
    monkeypatch.setattr("rollwise.utils.log.log.info", notices.append)

    def use(client):
        (short,) = ask(client, max_tokens=2, temperature=0, seed=1).choices
        assert (short.message.content, short.finish_reason) == ("Ye", "length")
        (stopped,) = ask(client, stop="s.", temperature=0, max_completion_tokens=10**9).choices
        assert (stopped.message.content, stopped.finish_reason) == ("Ye", "stop")

    sample, engine = with_client(use, ["Yes.", "Yes."], rollout__temperature=0.7)
    first, second = engine.samplings
    assert (first.temperature, first.max_tokens, second.max_tokens) == (0.7, 2, 997)
    assert second.stop == ("s.",)
    assert (scripted.said(sample, TOKENIZER), sample.finish) == ("YeYes.", "stop")
    assert ["The agent sets temperature, seed," in notice for notice in notices] == [True]


def test_what_cannot_be_honoured_or_read_is_refused(monkeypatch):
    warnings = []
    monkeypatch.setattr("rollwise.utils.log.log.warning", warnings.append)

    def use(client):
        for name, value in {
            "logit_bias": {"5": 100},
            "tool_choice": "required",
            "response_format": {"type": "json_object"},
            "logprobs": True,
            "chat_template_kwargs": {"enable_thinking": False},
            "n": 0,
            "max_tokens": -1,
            "tools": [{"type": "function"}],
        }.items():
            error = refusal(client, extra_body={name: value})
            assert (error.status_code, error.param.split(".")[0]) == (400, name)
        image = [{"type": "image_url", "image_url": {"url": "a.png"}}]
        for messages in ([], [{"role": "robot", "content": ""}], [HELLO[0] | {"content": image}]):
            assert refusal(client, messages).status_code == 400
        for body in (b"{", b"[]", b"\xff", b"[" * 100_000):
            assert post(client, body).json()["error"]["type"] == "invalid_request_error"
        assert post(client, b" " * (MAX_REQUEST_BYTES + 1)).status_code == 413
        with pytest.raises(openai.NotFoundError, match="only POST /v1/chat/completions"):
            client.responses.create(model="any", input="Hello")
        ask(client, logit_bias={}, tool_choice="auto", response_format={"type": "text"}, user="me")

    sample, _ = with_client(use)
    assert (sample.counts["turns"], sample.finish) == (1, "stop")
    assert len(warnings) == 4  # unsupported, invalid, too large and not found


def test_any_messages_get_a_reply_or_a_400():
    words = st.sampled_from(["user", "assistant", "tool", "function", "", "{", '{"a": 1}'])
    names = st.sampled_from(["function", "name", "arguments", "id", "type", "text"])
    junk = st.recursive(
        st.none() | st.integers(0, 1) | words,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=3),
    )
    optional = dict.fromkeys(["tool_calls", "tool_call_id", "name", "reasoning_content"], junk)
    roles = st.sampled_from(["system", "user", "assistant", "tool"])
    message = st.fixed_dictionaries({"role": roles, "content": words | junk}, optional=optional)
    echo = [*HELLO, {"role": "assistant", "content": "Yes."}]

    def use(client):
        ask(client)

        @settings(max_examples=150)
        @given(st.sampled_from([[], echo]), st.lists(message, max_size=3))
        def check(history, messages):
            body = json.dumps({"messages": history + messages, "tools": TOOLS[: len(messages) % 2]})
            assert post(client, body).status_code in (200, 400)

        check()

    with_client(use, episode__max_turns=999, rollout__max_tokens=9999)


def test_a_full_context_is_an_error_that_the_agent_can_recover_from():
    def use(client):
        for length in (200, 10**6):
            error = refusal(client, [{"role": "user", "content": "a" * length}])
            assert (error.status_code, error.code) == (400, "context_length_exceeded")
        ask(client)

    sample, _ = with_client(use, rollout__max_tokens=50, data__max_prompt_tokens=150)
    assert sample.finish == "stop"


def test_a_key_ends_with_its_episode_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "a1b2c3d4e5f6")
    keys, first = [], threading.Lock()

    def agent(base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        assert urlsplit(base_url).hostname == "127.0.0.1"
        ask(client, [{"role": "user", "content": f"{api_key} a1b2c3d4e5f6"}])
        if first.acquire(blocking=False):
            keys.append(api_key)
            raise ValueError(api_key)
        assert refusal(client.with_options(api_key="other")).code == "invalid_api_key"
        assert requests.get(f"{base_url}/models", timeout=60).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            for _ in range(600):
                time.sleep(0.1)
                client.with_options(api_key=keys[0]).models.list()

    group, engine = play(agent, samples=2)
    assert sorted(sample.finish for sample in group.samples) == ["error", "stop"]
    shown = repr([group.samples, engine.contexts])
    assert "ValueError" in shown
    assert "sk-rollwise" not in shown
    assert "a1b2c3d4e5f6" not in shown


def test_asking_twice_gives_two_samples_and_a_retry_gives_one():
    def use(client):
        body = json.dumps({"messages": HELLO})

        def said(**headers):
            return post(client, body, **headers).json()["choices"][0]["message"]["content"]

        assert said(**{"x-stainless-retry-count": "1"}) == "0"  # its first try never arrived
        assert said(**{"x-stainless-retry-count": "0"}) == "1"
        assert said(**{"x-stainless-retry-count": "1"}) == "1"
        assert [said(**{"Idempotency-Key": key}) for key in "aab"] == ["2", "2", "3"]
        assert [choice.message.content for choice in ask(client, n=2).choices] == ["4", "5"]

    sample, engine = with_client(use, "012345")
    assert scripted.said(sample, TOKENIZER) == "012345"
    assert len(set(engine.seeds)) == 6
    assert with_client(use, "012345")[1].seeds == engine.seeds


def test_a_reply_that_the_client_gave_up_on_is_not_trained():
    started, cancelled = threading.Event(), threading.Event()

    async def say(context):
        if not started.is_set():
            started.set()
            try:
                await asyncio.sleep(60)
            finally:
                cancelled.set()
        return "Yes.<|end|>"

    def use(client):
        body = json.dumps({"messages": HELLO})
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}"
            connection.sendall(
                f"{head}\r\nAuthorization: Bearer {client.api_key}\r\n\r\n{body}".encode()
            )
            assert started.wait(30)
        assert cancelled.wait(30)
        assert post(client, body, **{"x-stainless-retry-count": "1"}).ok

    sample, _ = with_client(use, say)
    assert scripted.said(sample, TOKENIZER) == "Yes.<|end|>"


def test_requests_of_one_episode_overlap():
    barrier = asyncio.Barrier(3)

    async def say(context):
        await barrier.wait()
        return f"{context.partition('#')[2][0]}<|end|>"

    def branch(client, number):
        messages = [{"role": "user", "content": f"#{number}"}]
        for _ in range(2):
            messages += [ask(client, messages).choices[0].message, *HELLO]

    def use(client):
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(branch, [client] * 3, range(3)))

    def agent(base_url, api_key):
        use(openai.OpenAI(base_url=base_url, api_key=api_key, timeout=30))

    group, engine = play(agent, say)
    sequences = map(TOKENIZER.decode, group.samples[0].sequences(group.prompt.token_ids))
    expected = [f"{text}{text.partition('#')[2][0]}<|end|>" for text in engine.contexts[3:]]
    assert sorted(sequences) == sorted(expected)


def keeps_asking(base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    while True:
        ask(client)


def asks_once(base_url, api_key):
    headers = {"Authorization": f"Bearer {api_key}"}
    requests.post(f"{base_url}/chat/completions", json={"messages": HELLO}, headers=headers)


async def hangs(base_url, api_key):
    asks_once(base_url, api_key)
    await asyncio.sleep(600)


@pytest.mark.parametrize(
    ("agent", "limit", "finish", "turns"),
    [
        (keeps_asking, {"episode__max_turns": 3}, "turns", 3),
        (keeps_asking, {"rollout__max_tokens": 12}, "length", 3),
        (hangs, {"episode__timeout": 2}, "time", 1),
    ],
)
def test_an_agent_that_meets_a_limit_is_cut_off(agent, limit, finish, turns):
    (sample,) = play(agent, **limit)[0].samples
    assert (sample.finish, sample.counts["turns"], sample.failure) == (finish, turns, None)
    assert sample.rewards == {"environment": 0}


def test_a_cut_off_agent_does_not_beat_an_answer_and_a_failed_one_is_left_out():
    kinds = iter(["answers", "loops", "fails"])

    def agent(base_url, api_key):
        ask(openai.OpenAI(base_url=base_url, api_key=api_key))
        match next(kinds):
            case "loops":
                keeps_asking(base_url, api_key)
            case "fails":
                raise KeyError("a bug")
        return -2

    samples = {s.finish: s for s in play(agent, samples=3, episode__max_turns=2)[0].samples}
    assert samples["stop"].rewards == samples["turns"].rewards == {"environment": -2}
    assert (samples["error"].rewards, samples["error"].ignored) == ({}, True)
    assert "KeyError: 'a bug'" in samples["error"].failure


@pytest.mark.parametrize("blocks", [False, True], ids=["waiting", "blocked loop"])
def test_the_engines_time_is_not_the_agents(blocks):
    async def say(context):
        if blocks:
            time.sleep(1.5)
        else:
            await asyncio.sleep(1.5)
        return "Yes.<|end|>"

    assert play(asks_once, say, episode__timeout=1)[0].samples[0].finish == "stop"


def test_the_engines_failure_stops_the_run_whatever_the_agent_makes_of_it():
    def say(context):
        raise RollwiseError("the engine broke")

    def agent(base_url, api_key):
        refusal(openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0))
        return 0

    with pytest.raises(RollwiseError, match="the engine broke"):
        play(agent, say)


def test_a_port_that_is_taken_is_named():
    async def twice():
        async with Endpoint("127.0.0.1", 0, "m") as first:
            await Endpoint("127.0.0.1", urlsplit(first.base_url).port, "m").__aenter__()

    with pytest.raises(RollwiseError, match=r"cannot listen on episode\.host"):
        asyncio.run(twice())


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        ({"port": 80}, "needs episode.agent"),
        ({"agent": "a.py:b", "tools": "a.py:c"}, "runs its own tools"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(episode, message):
    with pytest.raises(RollwiseError, match=message):
        tiny.config({f"episode.{key}": value for key, value in episode.items()})
