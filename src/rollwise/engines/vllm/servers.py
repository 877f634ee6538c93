"""Launching vLLM's servers, or attaching to running ones, and connecting the weight sync."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rollwise.accelerator import Accelerator
from rollwise.config import Config
from rollwise.engines.vllm import buckets
from rollwise.engines.vllm.client import Client
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.engines.vllm.launch import EXTENSION, MemoryShare, Placement, describe_launch
from rollwise.engines.vllm.process import ServerProcess
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.transports import FolderTransport, Transport, WorkerTransport
from rollwise.model.export import CheckpointNames
from rollwise.model.loading import ModelFiles
from rollwise.tasks import gather


class Servers:
    """The replicas of a run. All that is started here is ended by `stack`."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        accelerator: Accelerator,
        context: int,
        stack: contextlib.AsyncExitStack,
    ) -> None:
        self._config, self._files, self._accelerator = config, files, accelerator
        self._context, self._stack = context, stack
        # Only this user can enter it, which is what guards the servers' sockets.
        self._private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollwise-")))
        self.replicas: list[Replica] = []

    async def attach(self) -> None:
        engine = self._config.engine
        await self._inspect([Client.to_url(url, engine.timeout) for url in engine.url])
        lacking = [replica for replica in self.replicas if not replica.has_extension]
        if lacking and engine.sync == "broadcast":
            raise lacking[0].client.error(
                f"needs --worker-extension-cls {EXTENSION} for broadcasts"
            )

    async def launch(self, placement: Placement, memory: MemoryShare, logs: Path) -> None:
        engine, clients = self._config.engine, []
        processes: list[ServerProcess] = []
        self._stack.callback(_stop, processes)
        for number, devices in enumerate(placement.devices):
            socket = self._private / f"{number}.sock"
            launch = describe_launch(
                self._config,
                self._accelerator,
                devices,
                memory,
                self._context,
                socket,
                self._files.multimodal,
            )
            processes.append(ServerProcess(launch, logs / f"vllm-{number}.log", self._private))
            clients.append(
                Client.to_socket(f"vLLM replica {number}", socket, engine.timeout, processes[-1])
            )
        await self._inspect(clients)

    async def connect(self, model: Any) -> VllmEngine:
        config, rename = self._config, CheckpointNames(model)
        weights = dict(model.named_parameters())
        capacity = buckets.capacity_for(tensor.nbytes for _, tensor in rename(weights))
        transport: Transport
        if config.engine.sync == "folder" or not all(r.has_extension for r in self.replicas):
            folder = config.engine.sync_folder or config.output
            transport = FolderTransport(self.replicas, folder, capacity)
        else:
            host = urlsplit(config.engine.url[0]).hostname if config.engine.url else None
            transport = WorkerTransport(
                self.replicas,
                self._accelerator,
                capacity,
                self._private,
                config.engine.timeout,
                host,
            )
            self._stack.callback(transport.close)
            await transport.connect(allow_ipc=config.engine.sync == "auto")
        return VllmEngine(
            self.replicas, transport, rename, set(weights), self._files.eos_ids, config
        )

    async def _inspect(self, clients: list[Client]) -> None:
        for client in clients:
            self._stack.push_async_callback(client.close)
        self.replicas = await gather(map(self._inspect_one, clients))

    async def _inspect_one(self, client: Client) -> Replica:
        if client.process:
            await client.wait_until_up(self._config.engine.start_timeout)
        vocabulary, dtype = self._files.config.vocab_size, self._accelerator.dtype_name
        return await Replica.inspect(client, vocabulary, self._context, dtype)


def _stop(processes: list[ServerProcess]) -> None:
    for process in processes:
        process.begin_stopping()
    for process in processes:
        process.wait()
