"""Launching vLLM's servers, or attaching to running ones, and connecting the weight sync."""

from typing import Any
from urllib.parse import urlsplit

from rollwise.accelerator import Accelerator
from rollwise.config import Config
from rollwise.engines.vllm import buckets
from rollwise.engines.vllm.client import Client
from rollwise.engines.vllm.engine import VllmEngine
from rollwise.engines.vllm.launch import EXTENSION, engine_launch
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.transports import FolderTransport, Transport, WorkerTransport
from rollwise.model.export import CheckpointNames
from rollwise.model.loading import ModelFiles
from rollwise.placement import MemoryShare, Placement
from rollwise.tasks import gather


class Servers:
    """The replicas of a run."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        accelerator: Accelerator,
        context: int,
        launcher: Launcher,
    ) -> None:
        self._config, self._files, self._accelerator = config, files, accelerator
        self._context, self._launcher = context, launcher
        self.replicas: list[Replica] = []

    async def attach(self) -> None:
        engine = self._config.engine
        clients = [Client.to_url("vLLM", url, engine.timeout) for url in engine.url]
        for client in clients:
            self._launcher.stack.push_async_callback(client.close)
        self.replicas = await gather(map(self._inspect, clients))
        lacking = [replica for replica in self.replicas if not replica.has_extension]
        if lacking and engine.sync == "broadcast":
            raise lacking[0].client.error(
                f"needs --worker-extension-cls {EXTENSION} for broadcasts"
            )

    async def launch(self, placement: Placement, memory: MemoryShare) -> None:
        config, clients = self._config, []
        for number, devices in enumerate(placement.replicas):
            launch = engine_launch(
                config, self._files, self._accelerator, devices, memory, self._context
            )
            clients.append(
                self._launcher.start(f"vLLM replica {number}", launch, config.engine.timeout)
            )
        self.replicas = await gather(map(self._inspect, clients))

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
                self._launcher.private,
                config.engine.timeout,
                host,
            )
            self._launcher.stack.callback(transport.close)
            await transport.connect(allow_ipc=config.engine.sync == "auto")
        return VllmEngine(
            self.replicas, transport, rename, set(weights), self._files.eos_ids, config
        )

    async def _inspect(self, client: Client) -> Replica:
        if client.process:
            await client.wait_until_up(self._config.engine.start_timeout)
        vocabulary, dtype = self._files.config.vocab_size, self._accelerator.dtype_name
        return await Replica.inspect(client, vocabulary, self._context, dtype)
