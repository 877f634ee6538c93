"""A fault in the user's code costs only its own episode, and nothing outlives the run."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from rollwise.errors import EpisodeError, RollwiseError
from rollwise.records import Prompt
from rollwise.rollout.host import Host
from rollwise.utils.watchdog import is_running
from test_host import asynchronous, config, opened

PROMPT = Prompt("Go.", [])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")


def wait_for_end(processes):
    deadline = time.monotonic() + 30
    while survivors := list(filter(is_running, processes)):
        assert time.monotonic() < deadline, survivors
        time.sleep(0.02)


async def run(episode, code):
    return (await episode.call("python", {"code": code})).content


class Python:
    """A tool that runs whatever it is given."""

    def reset(self, folder=None):
        self.folder = folder

    def python(self, code: str) -> object:
        scope = {"os": os, "signal": signal, "time": time, "leave": leave}
        exec(code, scope)
        return scope.get("result")

    def close(self):
        if self.folder:
            Path(self.folder, str(os.getpid())).touch()


def leave():
    """Start a plain child, one in a session of its own, and a daemon whose parent has exited."""
    pids = [subprocess.Popen(["sleep", "99"], start_new_session=own).pid for own in (False, True)]
    script = "sleep 99 >/dev/null 2>&1 & echo $!"
    daemon = subprocess.check_output(["sh", "-c", script], start_new_session=True)
    return [os.getpid(), *pids, int(daemon)]


async def family_of(episode):
    await episode.reset()
    return list(map(psutil.Process, json.loads(await run(episode, "result = leave()"))))


@on_linux
@asynchronous
async def test_a_fault_costs_only_its_own_episode(tmp_path):
    faults = {
        "while True: pass": TimeoutError,
        "time.sleep(99)": TimeoutError,
        "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(99)": TimeoutError,
        "os._exit(0)": EpisodeError,
        "os.kill(os.getpid(), signal.SIGKILL)": EpisodeError,
        "os.killpg(0, signal.SIGTERM)": EpisodeError,
        "os.fork() and os._exit(0); time.sleep(99)": EpisodeError,  # its child holds the socket
    }
    settings = {"tools": [Python], "workers": None, "timeout": 3}
    async with opened(len(faults) + 1, {"folder": str(tmp_path)}, **settings) as episodes:
        *families, own = [await family_of(episode) for episode in episodes]
        *faulty, healthy = episodes
        errors = await asyncio.gather(*map(run, faulty, faults), return_exceptions=True)
        assert list(map(type, errors)) == list(faults.values())
        await asyncio.gather(*(episode.close() for episode in faulty))
        wait_for_end([process for family in families for process in family])
        # Those that could be interrupted were closed, so they could free what they held.
        assert {int(path.name) for path in tmp_path.iterdir()} == {f[0].pid for f in families[:2]}
        assert all(map(is_running, own))
        assert await run(healthy, "result = 1") == "1"
    wait_for_end(own)
    assert not any(episode.close_failure for episode in episodes)


@asynchronous
async def test_a_server_that_dies_is_replaced_with_the_same_code(tmp_path):
    file = tmp_path / "tools.py"
    file.write_text("import os\ndef server() -> int:\n    return os.getppid()\n")
    async with Host(config(tools=[f"{file}:server"], workers=None)) as host:
        async with host.open(PROMPT, 1, 0) as (episode,):
            await episode.reset()
            server = psutil.Process(int((await episode.call("server", {})).content))
            server.kill()
            wait_for_end([server])
            assert not (await episode.call("server", {})).is_error
        file.write_text("broken(")
        async with host.open(PROMPT, 1, 0) as (episode,):
            await episode.reset()
            assert int((await episode.call("server", {})).content) != server.pid


@on_linux
def test_nothing_is_left_when_a_script_is_killed(tmp_path):
    script = """
        import asyncio, sys
        sys.path.append(sys.argv[1])
        from test_host_processes import leave, opened

        async def main(greeting="closure"):
            def tool(spin: bool) -> str:
                leave()
                print("spinning" if spin else "idle", flush=True)
                while spin:
                    pass
                return greeting

            async with opened(2, tools=[tool], workers=None) as episodes:
                for spin, episode in enumerate(episodes):
                    await episode.reset()
                    assert (await episode.call("tool", {"spin": spin})).content == greeting

        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), str(Path(__file__).parent)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert [process.stderr.readline() for _ in range(2)] == ["idle\n", "spinning\n"]
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(family) == 10  # the server, its watchdog, and two episodes with three children each
    wait_for_end(family)


@asynchronous
async def test_episodes_share_one_import_but_no_state(tmp_path):
    (tmp_path / "lines").write_text("first\nsecond\n")
    (tmp_path / "tools.py").write_text(
        textwrap.dedent(f"""
            import random, numpy.random
            LOG = open({str(tmp_path / "log")!r}, "w")
            LOG.write("imported")
            LINES, CALLS = open({str(tmp_path / "lines")!r}), []

            def look() -> list:
                CALLS.append(LOG.write('.'))
                return [len(CALLS), LINES.readline(), random.random(), numpy.random.rand()]
        """)
    )
    seen, most = [], 0

    async def group(host):
        nonlocal most
        async with host.open(PROMPT, 4, 0) as episodes:
            running.append(episodes)
            most = max(most, 4 * len(running))
            for episode in episodes:
                await episode.reset()
                seen.append(json.loads((await episode.call("look", {})).content))
            running.remove(episodes)

    running = []
    async with Host(config(tools=[f"{tmp_path}/tools.py:look"], workers=9)) as host:
        await asyncio.gather(*(group(host) for _ in range(6)))
    assert [result[:2] for result in seen] == [[1, "first\n"]] * 24
    assert len({number for result in seen for number in result[2:]}) == 48
    assert ((tmp_path / "log").read_text(), most) == ("imported" + "." * 24, 8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import socket; PAIR = socket.socketpair()", "opened a connection.*workers = 0"),
        ("import threading as t; t.Timer(99, print).start()", "started a thread.*workers = 0"),
        ("import sqlite3; DB = sqlite3.connect(__file__ + '.db')", "reading and writing"),
        ("raise KeyError('oops')", "(?s)cannot import.*KeyError: 'oops'"),
    ],
)
@asynchronous
async def test_an_import_that_episodes_cannot_share_is_refused(tmp_path, line, message):
    (tmp_path / "tools.py").write_text(f"{line}\ndef tool() -> None: ...\n")
    with pytest.raises(RollwiseError, match=message):
        await Host(config(tools=[f"{tmp_path}/tools.py:tool"], workers=None)).__aenter__()


@asynchronous
async def test_a_closure_that_cannot_be_copied_is_refused():
    lock = threading.Lock()

    def tool() -> bool:
        return lock.locked()

    with pytest.raises(RollwiseError, match=r"cannot be sent.*episode\.workers = 0"):
        await Host(config(tools=[tool], workers=None)).__aenter__()


class Client:
    """As a client of MCP is: it has a task in the background, and ends in the task that began."""

    async def reset(self):
        self.task, self.beat = asyncio.current_task(), asyncio.create_task(asyncio.sleep(0.01))

    def has_beaten(self) -> bool:
        return self.beat.done()

    async def close(self):
        assert asyncio.current_task() is self.task


@asynchronous
async def test_async_methods_share_a_task_and_a_loop_that_keeps_running():
    async with opened(tools=[Client], workers=None) as (episode,):
        await episode.reset()
        async with asyncio.timeout(30):
            while (await episode.call("has_beaten", {})).content == "false":
                await asyncio.sleep(0.01)
    assert episode.close_failure is None


@pytest.mark.parametrize("workers", [None, 0])
@asynchronous
async def test_an_agent_that_is_stopped_can_clean_up(tmp_path, workers):
    async def agent(base_url, api_key):
        try:
            (tmp_path / "began").touch()
            await asyncio.sleep(99)
        finally:
            (tmp_path / "cleaned").touch()

    async with opened(agent=agent, workers=workers) as (episode,):
        running = asyncio.create_task(episode.run_agent({"base_url": "", "api_key": ""}))
        while not (tmp_path / "began").exists():
            await asyncio.sleep(0.01)
        running.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await running
    assert (tmp_path / "cleaned").exists()
