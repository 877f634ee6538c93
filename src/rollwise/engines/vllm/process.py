"""The process of a vLLM server that Rollwise launched, and its log."""

import asyncio
import os
import re
import subprocess
from pathlib import Path
from typing import Protocol

from rollwise.device import variables
from rollwise.engines.vllm.launch import SLEEP_FLAG, STANDALONE, Launch
from rollwise.utils.watchdog import guarded

STOP_SECONDS = 30
DEFAULTS = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
TAIL_BYTES, TAIL_LINES = 2**18, 6
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*|CUDA out of memory.*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Log:
    """A server's log file. A restart appends to it, so only what is written from now on is read."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self.path = path
        self.skip_to_end()

    def skip_to_end(self) -> None:
        """Ignore all that has been written so far."""
        self._start = self.path.stat().st_size

    def last_words(self) -> str:
        """Return the first errors in the log's tail, or its last lines if there are none.

        The first error is usually the cause of the others.
        """
        with self.path.open("rb") as file:
            file.seek(max(self._start, self.path.stat().st_size - TAIL_BYTES))
            text = _COLOUR.sub("", file.read().decode(errors="replace"))
        errors = list(dict.fromkeys(_ERROR.findall(text)))  # in order, without repeats
        lines = errors[:TAIL_LINES] or text.splitlines()[-TAIL_LINES:]
        return "\n".join([f"From its log, {self.path}:", *(f"  {line[:500]}" for line in lines)])


class Process(Protocol):
    """A launched server, on this machine or on another node."""

    log: Log

    def exit_status(self) -> int | None:
        """Return the exit status, or None while the server runs."""

    async def stop(self) -> None:
        """Stop all of the server's processes, and wait for them."""


class ServerProcess:
    """A server on this machine, which dies with this process.

    If this process dies, the folder `private`, which holds the server's socket, is deleted too.
    """

    def __init__(self, launch: Launch, log: Log, private: Path) -> None:
        self.log = log
        environment = DEFAULTS | dict(os.environ) | launch.environment
        path = [str(STANDALONE), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        variables.prepare_hccl(environment)
        if SLEEP_FLAG in launch.command:
            environment |= variables.without_expandable_segments(environment)
        with log.path.open("ab") as output:
            self._guardian = subprocess.Popen(
                guarded(launch.command, private),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches only the run, which stops its servers
            )

    @property
    def pid(self) -> int:
        """Return the pid of the guardian process, which is the server's parent."""
        return self._guardian.pid

    def exit_status(self) -> int | None:
        """Return the exit status, or None while the server runs."""
        return self._guardian.poll()

    async def stop(self) -> None:
        """Stop all of the server's processes, and wait for them."""
        self._guardian.terminate()
        await asyncio.to_thread(self._guardian.wait, STOP_SECONDS)
