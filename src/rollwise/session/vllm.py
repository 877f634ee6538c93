"""Starting vLLM as a session's engine: attached or launched, and with a verified weight sync."""

import functools
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rollwise.distributed.group import WorkerGroup
from rollwise.distributed.sites import Site
from rollwise.distributed.verification import LONG_PROBE_TOKENS, PROBE_TOKENS, SyncVerifier
from rollwise.distributed.vllm import preflight
from rollwise.distributed.vllm.transports import FolderTransport, WorkerTransport
from rollwise.distributed.worker import Worker
from rollwise.engines.vllm.engine import VllmEngine, WeightTransport
from rollwise.engines.vllm.launch import MemoryShare, check_launchable, engine_launch
from rollwise.engines.vllm.replica import Replica
from rollwise.engines.vllm.servers import Inspect, Servers
from rollwise.errors import RollwiseError
from rollwise.model.routing import routes_shape
from rollwise.utils.log import log
from rollwise.utils.tasks import gather

if TYPE_CHECKING:
    from rollwise.session.setup import Setup


async def attach_or_check(setup: "Setup", site: Site) -> Servers | None:
    """Before the model loads, attach to `engine.url`, or check that vLLM could be launched."""
    config, engine = setup.config, setup.config.engine
    if engine.url:
        servers = await attach(setup, site)
        await preflight.check_attached(config, site, servers.replicas)
        return servers
    check_launchable("engine", engine.command, engine.tp, setup.files.config)
    if not site.accelerator.is_cpu:  # which needs neither NCCL nor IPC handles
        await preflight.check_launched(config, site)
    return None


async def attach(setup: "Setup", site: Site) -> Servers:
    """Connect to the servers at `engine.url`, and check their settings."""
    return await Servers.attach(setup.config.engine, _inspector(setup, site), site.launcher.stack)


async def start_engine(
    setup: "Setup",
    site: Site,
    workers: WorkerGroup,
    attached: Servers | None,
    max_logprob_gap: float,
    version: int,
) -> VllmEngine:
    """Return an engine that has been seen to follow the learner, and has its weights."""
    config, files = setup.config, setup.files
    device = site.accelerator
    length = PROBE_TOKENS
    if device.device.type == "npu":
        length = min(LONG_PROBE_TOKENS, _context(setup) - 1)
    verifier = SyncVerifier(workers, files.config.vocab_size, max_logprob_gap, length)
    await verifier.prepare()
    servers, level = attached, None
    if servers is None:
        memory = await _make_room(setup, site, workers)
        servers = await _launch(setup, site, memory)
        level = device.sleep_level if memory.sleeps else None
    transport = _transport(setup, site, workers, servers)
    verify = None if transport.checks_content else verifier.check_sync
    routes = routes_shape(files.config) if config.trainer.router_replay else None
    engine = VllmEngine(servers, transport, files.eos_ids, routes, verify=verify, sleep_level=level)
    await verifier.check_at_start(engine, version)
    await gather(replica.check_sampling(files.eos_ids, routes) for replica in engine.replicas)
    log.info(f"vLLM is ready. Weights travel by {transport.description}.")
    return engine


async def _make_room(setup: "Setup", site: Site, workers: WorkerGroup) -> MemoryShare:
    """Decide vLLM's share of memory, and offload the optimizer if that takes sleep mode."""
    rollout = setup.config.rollout
    tokens_per_group = setup.prompts.longest + rollout.samples * rollout.max_tokens
    bytes_per_token = setup.files.cache_bytes_per_token(site.accelerator.dtype)
    cache_bytes = rollout.prompts_in_flight * tokens_per_group * bytes_per_token
    if setup.config.engine.sync != "folder":  # its buffer stays, so it must not count as free
        await workers.all(Worker.open_sender, servers_are_ours=True)
    shares = await workers.all(Worker.vllm_memory, site.placement, cache_bytes)
    memory = min(shares, key=lambda share: (not share.sleeps, share.fraction or 0))
    if memory.sleeps and rollout.max_lag:
        raise RollwiseError(
            "rollout.max_lag needs vLLM to stay awake, and it does not fit beside the learner; "
            "give it a device of its own, or set engine.sleep = false to try anyway"
        )
    if memory.sleeps:
        log.info("vLLM is colocated with the learner, and will sleep while that trains.")
        await workers.all(Worker.offload)
    return memory


async def _launch(setup: "Setup", site: Site, memory: MemoryShare) -> Servers:
    log.info("Starting vLLM, which can take minutes. It logs to vllm-replica-N.log.")
    config, files, device, context = setup.config, setup.files, site.accelerator, _context(setup)
    # A user's loop or agent may ask for stop strings, for which vLLM needs its tokenizer.
    may_stop_at_text = setup.any_rows or bool(config.episode.agent)
    launches = [
        engine_launch(config, files, device, devices, memory, context, may_stop_at_text)
        for devices in site.placement.replicas
    ]
    return await Servers.launch(config.engine, _inspector(setup, site), site.launcher, launches)


def _context(setup: "Setup") -> int:
    return max(setup.prompts.longest + setup.config.rollout.max_tokens, PROBE_TOKENS + 1)


def _inspector(setup: "Setup", site: Site) -> Inspect:
    return functools.partial(
        Replica.inspect,
        vocabulary=setup.files.config.vocab_size,
        context=_context(setup),
        dtype=site.accelerator.dtype_name,
    )


def _transport(
    setup: "Setup", site: Site, workers: WorkerGroup, servers: Servers
) -> WeightTransport:
    engine = setup.config.engine
    if engine.sync == "folder" or not all(replica.has_extension for replica in servers.replicas):
        return FolderTransport(workers, engine.sync_folder or site.launcher.logs)
    host = urlsplit(engine.url[0]).hostname if engine.url else site.host
    meeting = host or site.launcher.private
    return WorkerTransport(workers, engine, meeting, site.accelerator.device.type)
