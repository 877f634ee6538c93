"""Faults that real vLLM cannot be made to show on demand, injected with stand-in servers."""

import asyncio
import contextlib
import copy
import signal
import sys
import time

import psutil
import pytest
import torch
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

import servers
from rollwise import RollwiseError
from rollwise.distributed.vllm import buckets
from rollwise.engines.vllm import client as client_module
from rollwise.engines.vllm import http
from rollwise.engines.vllm.client import Client
from rollwise.engines.vllm.completions import BadReplyError, Completion, CompletionRequest
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.scoring import COMPLETIONS
from rollwise.engines.vllm.standalone.rollwise_worker import checksum, views
from rollwise.records import SamplingParams

ASK = CompletionRequest([5, 6], SamplingParams(max_tokens=2), {2}, count=2)
REPLY = {
    "choices": [
        {"index": 1, "token_ids": [7, 8], "logprobs": {"token_logprobs": [-1.0, -2.0]}},
        {"index": 0, "token_ids": [2], "logprobs": {"token_logprobs": [-0.5]}},
    ]
}
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)


def with_server(handler, use, timeout=5):
    """Run `use(client)` against a server that answers every route with `handler`."""

    async def run():
        runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        client = Client.to_url("vLLM", f"http://127.0.0.1:{runner.addresses[0][1]}", timeout)
        try:
            return await use(client)
        finally:
            await client.close()
            await runner.cleanup()

    return asyncio.run(run())


def answering(*replies):
    """A handler that gives these (status, text) replies in turn."""
    pending = list(replies)

    async def handler(_):
        status, text = pending.pop(0)
        return web.Response(status=status, text=text)

    return handler


def test_choices_are_put_in_order_and_classified():
    expected = [
        Completion([2], [-0.5], "stop", prefill_tokens=2),
        Completion([7, 8], [-1.0, -2.0], "length"),
    ]
    assert ASK.parse(REPLY, vocabulary=9) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": 0}, "2 were asked for"),
        ({"token_ids": [7, 9]}, "outside the vocabulary"),
        ({"token_ids": [2, 8]}, "after an EOS"),
        ({"token_ids": [7]}, "1 tokens with 2"),
        ({"logprobs": None}, "no token ids or log-probabilities"),
        ({"logprobs": {"token_logprobs": [-1.0, -9999.0]}}, "masked"),
        (
            {"token_ids": [7], "logprobs": {"token_logprobs": [-1]}, "finish_reason": "abort"},
            "abort",
        ),
    ],
)
def test_a_bad_reply_is_refused(change, message):
    first, second = REPLY["choices"]
    with pytest.raises(BadReplyError, match=message):
        ASK.parse({"choices": [first | change, second]}, vocabulary=9)


@given(st.sampled_from(["index", "token_ids", "logprobs"]), json_values)
def test_any_reply_parses_to_something_valid_or_is_refused(key, value):
    reply = copy.deepcopy(REPLY)
    reply["choices"][0][key] = value
    for candidate in (reply, value, {"choices": value}):
        with contextlib.suppress(BadReplyError):
            parsed = ASK.parse(candidate, vocabulary=9)
            assert [len(c.token_ids) for c in parsed] == [len(c.logprobs) for c in parsed]
            assert len(parsed) == 2
    with pytest.raises(BadReplyError):
        COMPLETIONS.parse({"choices": [{"prompt_logprobs": value}]}, [1, 1234], 1, 0)


def test_only_calls_that_change_nothing_are_repeated():
    replies = [(503, "paused"), (200, "7")]
    assert with_server(answering(*replies), lambda client: client.ask("/x", {})) == 7
    with pytest.raises(RollwiseError, match="/pause with 503: paused"):
        with_server(answering(*replies), lambda client: client.post("/pause"))
    with pytest.raises(RollwiseError, match="/x with 500: broken"):
        with_server(answering((500, "broken"), (200, "7")), lambda client: client.ask("/x", {}))


def test_a_late_huge_or_garbled_reply_is_an_error(monkeypatch):
    with pytest.raises(RollwiseError, match=r"did not answer /x within 0\.1 s"):
        with_server(lambda _: asyncio.sleep(60), lambda client: client.ask("/x", {}), timeout=0.1)
    with pytest.raises(RollwiseError, match="other than JSON: <html>"):
        with_server(answering((200, "<html>")), lambda client: client.get("/x"))
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 9)
    with pytest.raises(RollwiseError, match="over 9 bytes"):
        with_server(answering((200, "1" * 10)), lambda client: client.get("/x"))


def test_a_control_call_does_not_wait_for_a_dead_engine(monkeypatch):
    monkeypatch.setattr(client_module, "WATCH_SECONDS", 0.01)
    monkeypatch.setattr(client_module, "RETRY_PAUSES", ())
    health = [200, 200, 503]

    async def handler(request):
        await asyncio.sleep(60 * (request.path != "/health"))
        return web.Response(status=health.pop(0))

    with pytest.raises(RollwiseError, match="/health with 503"):
        with_server(handler, lambda client: Replica(client, "m", 9, 1, 1, True).pause())


def test_a_server_without_control_routes_is_told_what_to_set():
    handler = answering((200, '{"data": [{"id": "m", "max_model_len": 99}]}'), (404, ""))
    with pytest.raises(RollwiseError, match="VLLM_SERVER_DEV_MODE=1"):
        with_server(handler, lambda client: Replica.inspect(client, 9, 9, "float32"))


def test_a_cache_reset_that_reports_failure_stops_the_run():
    handler = answering((200, '{"success": false}'))
    with pytest.raises(RollwiseError, match="prefix cache"):
        with_server(handler, lambda client: Replica(client, "m", 9, 1, 1, True).clear_cache())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("raise ValueError('no room at all')", r"(?s)status 1.*ValueError: no room at all"),
        (
            "import time; print('loading', flush=True); time.sleep(99)",
            r"(?s)start_timeout.*loading",
        ),
    ],
)
def test_a_server_that_does_not_come_up_is_quoted(tiny_model, tmp_path, script, message):
    settings = {"engine.command": [sys.executable, "-c", script], "engine.start_timeout": 2}
    with (
        pytest.raises(RollwiseError, match=message),
        servers.paired(tiny_model, tmp_path, settings),
    ):
        pass
    assert not [p for p in psutil.Process().children(recursive=True) if script in p.cmdline()]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_even_a_stubborn_server_ends_with_its_run(run_settings, tmp_path, how):
    (tmp_path / "stubborn.sh").write_text(f"trap '' TERM; sleep 99 & touch {tmp_path}/up; wait")
    engine = {"engine.kind": "vllm", "engine.command": f"sh {tmp_path}/stubborn.sh"}
    settings = run_settings | engine | {"reward": "math"}
    with servers.command(settings) as run:
        while not (tmp_path / "up").exists():
            assert run.poll() is None
            time.sleep(0.1)
        processes = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
        servers.assert_all_end(processes)
    assert len(processes) == 4  # the guardian, its watchdog, the server and its child
    assert run.returncode != 0


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=8), st.integers(1, 50_000))
def test_buckets_carry_every_tensor_within_their_bound(sizes, limit):
    dtypes = (torch.bfloat16, torch.float32)
    weights = [(str(i), torch.randn(size).to(dtypes[i % 2])) for i, size in enumerate(sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets, "BUCKET_BYTES", limit)
        capacity = buckets.capacity_for(tensor.nbytes for _, tensor in weights)
    assert capacity < max(limit, 4 * max(sizes)) + 8192 + 512
    filled, arrived = list(buckets.fill(weights, capacity)), {}
    for bucket in filled:
        assert 0 < bucket.size <= capacity
        staged = views(torch.zeros(bucket.size, dtype=torch.uint8), bucket.entries)
        arrived |= {
            name: view.copy_(t) for (name, view), t in zip(staged, bucket.tensors, strict=True)
        }
    torch.testing.assert_close(arrived, dict(weights), rtol=0, atol=0)
    assert (
        [b.first for b in filled] == [b.last for b in filled][::-1] == [1] + [0] * (len(filled) - 1)
    )


@given(st.integers(0, 16383), st.integers(0, 16383))
def test_the_checksum_sees_changes_that_cancel_in_a_plain_sum(up, down):
    bucket = torch.full((16384,), 100, dtype=torch.uint8)
    before = checksum(bucket, [])
    bucket[up] += 1
    bucket[down - down % 8 + up % 8] -= 1
    assert (checksum(bucket, []) == before) == (up // 8 == down // 8)
