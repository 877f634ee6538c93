"""The receiving end of a weight sync, inside each vLLM worker.

This file needs only torch and vLLM, so it can be copied to wherever a server runs:

    PYTHONPATH=FOLDER vllm serve MODEL --worker-extension-cls rollwise_worker.Extension ...

The learner imports the functions above `Extension` too, so that both ends run the same code.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import socket
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor

PROTOCOL = 2
CHECKSUM_ROW_BYTES = 8192  # a bucket's size is a multiple of this
NPU_CHECKSUM_ROWS = 4096  # are summed at a time
STAMP_BYTES = 16  # a bucket starts with the weights' version, and its own number in their sync
PLAIN_METHODS = {"NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"}

# A tensor's place in a bucket: name, dtype, shape, first byte, end byte.
Entry = tuple[str, str, list[int], int, int]
Software = dict[str, str]  # the versions of "torch", "cuda", "nccl" and "torch_npu", or ""


def software() -> Software:
    """Return the versions that decide whether two processes can exchange weights."""
    nccl = torch.cuda.nccl.version()[:3] if dist.is_nccl_available() else ()
    npu = [found.version for found in importlib.metadata.distributions(name="torch_npu")]
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "",
        "nccl": ".".join(map(str, nccl)),
        "torch_npu": npu[0] if npu else "",
    }


def allocations(device: torch.device) -> int:
    """Return how many tensors this process has made on a GPU or NPU. It grows with each step."""
    if device.type == "cpu":
        return 0
    return torch.get_device_module(device).memory_stats(device).get("allocation.all.allocated", 0)


def stamp(bucket: Tensor) -> Tensor:
    """Return a view of the two integers at the start of `bucket`: its version and its number."""
    return bucket[:STAMP_BYTES].view(torch.int64)


def views(bucket: Tensor, entries: list[Entry]) -> list[tuple[str, Tensor]]:
    """Return the named tensors in `bucket`, a flat uint8 tensor, as views of it."""
    return [
        (name, bucket[start:end].view(getattr(torch, dtype)).view(shape))
        for name, dtype, shape, start, end in entries
    ]


def checksum(bucket: Tensor, entries: list[Entry]) -> str:
    """Return a checksum of a bucket and its entries, on which devices of one kind agree.

    It changes if any one bit flips, if a block moves, or if a tensor is renamed.
    """
    rows = bucket.view(-1, CHECKSUM_ROW_BYTES)
    # CANN does not promise that a sum wraps around, so there it gets words that cannot overflow.
    is_npu = bucket.device.type == "npu"
    blocks = rows.view(torch.int32).split(NPU_CHECKSUM_ROWS) if is_npu else [rows.view(torch.int64)]
    sums = torch.cat([block.long().sum(dim) for block in blocks for dim in (0, 1)]).cpu()
    return hashlib.sha256(sums.numpy().tobytes() + json.dumps(entries).encode()).hexdigest()


def physical_device(device: torch.device) -> str:
    """Return a name for `device` that all processes agree on, whatever index each gives it."""
    if device.type == "cuda":
        # To NCCL, processes with different host ids are on different machines.
        return f"{torch.cuda.get_device_properties(device).uuid}{os.environ.get('NCCL_HOSTID', '')}"
    if device.type == "cpu":
        return f"{socket.gethostname()}/cpu"
    visible, index = os.environ.get("ASCEND_RT_VISIBLE_DEVICES"), device.index or 0
    chip = int(visible.split(",")[index]) if visible else index
    # Containers number their chips anew. Only newer drivers have a UUID that tells those apart.
    uuid = getattr(torch.get_device_module("npu").get_device_properties(index), "uuid", "")
    return f"{socket.gethostname()}/npu/{chip}/{uuid}"


def share(buffer: Tensor) -> list[Any]:
    """Return an IPC handle of a device buffer, in a form that JSON can carry."""
    _, *handle = getattr(buffer.untyped_storage(), f"_share_{buffer.device.type}_")()
    return [{"hex": part.hex()} if isinstance(part, bytes) else part for part in handle]


def open_shared(handle: list[Any], device: torch.device) -> Tensor:
    """Open another process's buffer from its IPC handle. On a CPU, the handle names a file."""
    if device.type == "cpu":
        path, size = handle
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)
    parts = [bytes.fromhex(part["hex"]) if isinstance(part, dict) else part for part in handle]
    storage = getattr(torch.UntypedStorage, f"_new_shared_{device.type}")(device.index, *parts)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. No packet is sent."""
    family, _, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def join_store(directions: dict[str, Any]) -> Any:
    """Connect to the learner's torch.distributed store, by file or by TCP."""
    if "file" in directions:
        return dist.FileStore(directions["file"], -1)
    return dist.TCPStore(directions["host"], directions["port"], timeout=timedelta(seconds=300))


def join_group(
    store: Any, rank: int, size: int, device: torch.device, address: str, seconds: float
) -> Any:
    """Join a new NCCL, HCCL or gloo process group, and leave the default group to vLLM.

    A broadcast in it that fails, or takes more than `seconds`, raises an error.
    """
    store = dist.PrefixStore("group", store)
    if device.type == "cpu":
        backend: Any = dist.ProcessGroupGloo
        options = backend._Options()
        options._devices = [backend.create_device(hostname=address)]
    elif device.type == "cuda":
        backend = dist.ProcessGroupNCCL
        options = backend.Options()
    else:
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        backend = ProcessGroupHCCL
        options = backend.Options()
        options.global_ranks_in_group = []
        options.group_id = f"rollwise-{store.compare_set('id', '', os.urandom(8).hex()).decode()}"
    options._timeout = timedelta(seconds=seconds)
    with _blocking_waits():
        return backend(store, rank, size, options)


@contextlib.contextmanager
def _blocking_waits() -> Iterator[None]:
    """A group that is made in this block waits for its transfers, and raises their errors.

    By default `wait` only orders streams, and after an error a watchdog ends the whole process.
    """
    names = ("TORCH_NCCL_BLOCKING_WAIT", "TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, "1"))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)


def warm_up(group: Any, device: torch.device) -> None:
    """Make the first broadcast of a new group. NCCL and HCCL connect its members only then."""
    broadcast(group, torch.zeros(STAMP_BYTES, dtype=torch.uint8, device=device))


def abort(group: Any, device: torch.device) -> None:
    """Leave a group whose other members may be gone, and end any transfer that waits for them."""
    if device.type == "npu":  # where `abort` reaches only the empty method of the base class
        group.abort_hccl_comm("the weight sync has ended")
    else:
        group.abort()


def broadcast(group: Any, bucket: Tensor) -> None:
    """Send `bucket` from rank 0, which is the learner, to the rest of `group`, and wait."""
    options = dist.BroadcastOptions()
    options.rootRank = 0
    group.broadcast([bucket], options).wait()


class Extension:
    """vLLM mixes this into its worker class, and `/collective_rpc` reaches its one method."""

    def rollwise(self: Any, message: str) -> dict[str, Any]:
        """Carry out one JSON request from the learner. Return an error in place of raising it."""
        request = json.loads(message)
        # An exception would put the replies of tensor-parallel workers out of step for good.
        try:
            if request.get("protocol") != PROTOCOL:
                raise RuntimeError(f"the server has another version of {__name__}.py")
            if request["do"] == "describe":  # which needs no session, and disturbs none
                return _describe(next(self.get_model().parameters()).device)
            if request["do"] == "hello":
                earlier = getattr(self, "_rollwise_session", None)
                self._rollwise_session = _Session(self, request, earlier)
            session = getattr(self, "_rollwise_session", None)
            if session is None or session.run != request["run"]:
                raise RuntimeError("the server has restarted, or another run has taken it over")
            session.serve(request)
        except Exception:
            return {"error": traceback.format_exc(limit=-3)}
        return {}


def _describe(device: torch.device) -> dict[str, Any]:
    return {
        "device": physical_device(device),
        "software": software(),
        "allocations": allocations(device),
    }


class _Session:
    """The state that one vLLM worker keeps for one run.

    Replies go to the run's store, because with vLLM's own data parallelism only the first replica's
    replies come back over HTTP.
    """

    def __init__(self, worker: Any, request: dict[str, Any], earlier: "_Session | None") -> None:
        if earlier:
            earlier.close()
        self.run, self._seconds = request["run"], request["seconds"]
        self._config, self._model = worker.vllm_config, worker.get_model()
        self._device = next(self._model.parameters()).device
        parallel = self._config.parallel_config
        place = parallel.data_parallel_index * parallel.world_size + worker.rank
        self._name = f"{request['replica']}.{place}"
        self._learner = request["host"]
        self._store = join_store(request)
        # After a sleep on Ascend, only the earlier session still knows the original parameters.
        self.originals: dict[str, Any] = (
            earlier.originals if earlier else dict(self._model.named_parameters())
        )
        self._shared: Tensor | None = None
        self._group: Any = None
        self._in_place = self._loads_in_place()
        self._loaded: set[str] = set()
        self._stamps: list[list[int]] = []  # of the buckets of this sync

    def serve(self, request: dict[str, Any]) -> None:
        try:
            with torch.no_grad():
                answer = getattr(self, f"_{request['do']}")(request)
        except Exception:
            answer = {"error": traceback.format_exc(limit=-3)}
        self._store.set(self._name, json.dumps(answer | {"call": request["call"]}))

    def close(self) -> None:
        if self._group:
            abort(self._group, self._device)
        self._group = self._shared = None

    def _hello(self, request: dict[str, Any]) -> dict[str, Any]:
        return _describe(self._device)

    def _connect(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._name in request["handles"]:
            self._shared = open_shared(request["handles"][self._name], self._device)
        else:
            rank, size = request["group"].index(self._name) + 1, len(request["group"]) + 1
            address = address_towards(self._learner)
            self._group = join_group(self._store, rank, size, self._device, address, self._seconds)
            warm_up(self._group, self._device)
        return {}

    def _release(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
        return {}

    def _load(self, request: dict[str, Any]) -> dict[str, Any]:
        """Receive one bucket, by IPC or broadcast, and load its tensors into the model."""
        from vllm.config import set_current_vllm_config

        if self._shared is None:
            bucket = torch.empty(request["bytes"], dtype=torch.uint8, device=self._device)
            broadcast(self._group, bucket)
        else:
            bucket = self._shared[: request["bytes"]]
            # A reload holds on to tensors until their layer is complete, maybe buckets later.
            bucket = bucket if self._in_place else bucket.clone()
        with set_current_vllm_config(self._config):
            if request["first"]:
                self._loaded, self._stamps = set(), []
                if not self._in_place:
                    self._begin_reload()
            loaded = self._model.load_weights(views(bucket, request["entries"]))
            if loaded is None:
                raise RuntimeError("vLLM's code for this model does not say what it has loaded")
            self._loaded.update(loaded)
            if request["last"] and not self._in_place:
                self._finish_reload()
        # Reading the checksum also waits for the device to finish the copies.
        answer: dict[str, Any] = {"checksum": checksum(bucket, request["entries"])}
        self._stamps.append(stamp(bucket).tolist())
        if request["last"]:
            answer |= {"stamps": self._stamps, "missing": self._missing()[:20]}
        return answer

    def _missing(self) -> list[str]:
        """Return the parameters that this sync has given no value."""
        named = dict(self._model.named_parameters(remove_duplicate=False))
        # vLLM 0.26 reports the experts that it has loaded without this part of their names.
        known = {name.replace(".routed_experts.", "."): p for name, p in named.items()} | named
        loaded = {id(known[name]) for name in self._loaded if name in known}
        return [name for name, parameter in named.items() if id(parameter) not in loaded]

    def _loads_in_place(self) -> bool:
        """Return whether vLLM uses weights as loaded, so that its slower reload can be skipped."""
        config = self._config.model_config
        owners = (module for module in self._model.modules() if list(module.parameters(False)))
        methods = {type(getattr(owner, "quant_method", None)).__name__ for owner in owners}
        return (
            self._device.type == "cuda"
            and methods <= PLAIN_METHODS
            and not (config.use_mla or config.is_hybrid)
            and not hasattr(_reload_module(), "start_reload")  # newer vLLM decides this by itself
        )

    def _begin_reload(self) -> None:
        if self._device.type == "npu":
            restore_parameters(self._model, self.originals)
            restore_expert_loaders(self._model)
        reload = _reload_module()
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(self._model)

    def _finish_reload(self) -> None:
        reload, config = _reload_module(), self._config.model_config
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self._model, config, self._device)
        else:
            reload.finalize_layerwise_reload(self._model, config)


def restore_parameters(model: torch.nn.Module, originals: dict[str, Any]) -> None:
    """Undo what waking does on Ascend: it swaps expert weights for transposed views of them.

    Those have lost their loaders, and a reload would transpose them a second time.
    """
    for name, parameter in list(model.named_parameters()):
        if name in originals and parameter is not originals[name]:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, originals[name])


def restore_expert_loaders(model: torch.nn.Module) -> None:
    """Give expert weights the loader of their layer, which vllm-ascend drops as it lays them out.

    With expert parallelism, a layer is complete once this worker's own experts are in. If a later
    bucket has the other experts, vLLM asks the finished weights for their loader, which skips them.
    """
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if name in ("w13_weight", "w2_weight") and not hasattr(parameter, "weight_loader"):
                parameter.weight_loader = module.weight_loader  # type: ignore[attr-defined]


def _reload_module() -> Any:
    from vllm.model_executor.model_loader import reload

    return reload
