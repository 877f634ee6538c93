"""Starting a run's servers on private sockets, and stopping them together."""

import contextlib
import dataclasses
import re
import tempfile
from pathlib import Path

from rollwise.engines.vllm.client import Client
from rollwise.engines.vllm.launch import Launch
from rollwise.engines.vllm.process import ServerProcess


class Launcher:
    def __init__(self, logs: Path, stack: contextlib.AsyncExitStack) -> None:
        self.logs, self.stack = logs, stack
        # vLLM's control routes ignore its API key. What guards them is that only this user can
        # enter the folder that holds the sockets.
        self.private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollwise-")))
        self._processes: list[ServerProcess] = []
        stack.callback(self._stop)

    def start(self, name: str, launch: Launch, timeout: float) -> Client:
        """Returns at once. The server logs to a file called after `name`."""
        socket = self.private / f"{len(self._processes)}.sock"
        launch = dataclasses.replace(launch, command=[*launch.command, "--uds", str(socket)])
        log = self.logs / f"{re.sub(r'[^a-z0-9.]+', '-', name.lower())}.log"
        self._processes.append(ServerProcess(launch, log, self.private))
        client = Client.to_socket(name, socket, timeout, self._processes[-1])
        self.stack.push_async_callback(client.close)
        return client

    def _stop(self) -> None:
        for process in self._processes:
            process.begin_stopping()
        for process in self._processes:
            process.wait()
