"""A vLLM server that we started: its life, and what its log says about its death."""

import os
import re
import subprocess
import sys
from pathlib import Path

from rollwise.engines.vllm.launch import STANDALONE, Launch

STOP_SECONDS = 30
TAIL_BYTES, TAIL_LINES = 2**18, 6
_ERROR = re.compile(r"\b\w*(?:Error|Exception): .*|\berror: .*|CUDA out of memory.*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class ServerProcess:
    def __init__(self, launch: Launch, log: Path, private: Path) -> None:
        self._log = log
        guardian = [sys.executable, "-I", STANDALONE / "rollwise_guardian.py", os.getpid(), private]
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._guardian = subprocess.Popen(
                [*map(str, guardian), *launch.command],
                env=launch.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the run, which then stops its servers
            )

    @property
    def pid(self) -> int:
        return self._guardian.pid

    def exit_status(self) -> int | None:
        return self._guardian.poll()

    def begin_stopping(self) -> None:
        self._guardian.terminate()

    def wait(self) -> None:
        self._guardian.wait(STOP_SECONDS)

    def last_words(self) -> str:
        """The errors in the log, the first of which is usually the cause; or else its end."""
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - TAIL_BYTES))
            text = _COLOUR.sub("", file.read().decode(errors="replace"))
        lines = (
            list(dict.fromkeys(_ERROR.findall(text)))[:TAIL_LINES]
            or text.splitlines()[-TAIL_LINES:]
        )
        return "\n".join([f"From its log, {self._log}:", *(f"  {line[:500]}" for line in lines)])
