"""Checkpoints: written in the background, visible only when whole, and free of pickles."""

import concurrent.futures
import itertools
import json
import re
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from rollwise import files
from rollwise.errors import RollwiseError

FORMAT = 1
MANIFEST = "manifest.json"
FILE_BYTES = 2**28  # the writer holds a whole file in memory

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    run: dict[str, Any]  # what the run asked to keep beside the tensors

    def load_into(self, state: dict[str, Tensor]) -> None:
        reader = dcp.HuggingFaceStorageReader(str(self.folder))
        try:
            dcp.load(state, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise RollwiseError(f"{self.folder} does not fit this model: {_cause(error)}") from None


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep
        files.remove_leftovers(folder, "step-*")
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def latest(self, notify: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. None only if there is no checkpoint at all."""
        faults = []
        for step, folder in reversed(self._existing()):
            try:
                run = _verified_manifest(folder)["run"]
            except (OSError, ValueError, KeyError, TypeError) as fault:
                faults.append(f"{folder} is damaged: {fault}")
                continue
            for message in faults:
                notify(f"{message}. Using step {step} instead.")
            return Checkpoint(folder, step, run)
        if faults:
            raise RollwiseError("no whole checkpoint to resume from. " + "; ".join(faults))
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resumed run has passed over."""
        for later, folder in self._existing():
            if later > step:
                names = (folder.with_suffix(f".damaged-{n}") for n in itertools.count(1))
                folder.rename(next(name for name in names if not name.exists()))

    def save(self, step: int, state: Mapping[str, Tensor], run: dict[str, Any]) -> None:
        """Copy `state` to host memory and return, while a thread writes it."""
        self.wait()
        copy = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
        self._pending = self._writer.submit(self._write, step, copy, run)

    def check(self) -> None:
        """Raise if the last save has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, step: int, state: dict[str, Tensor], run: dict[str, Any]) -> None:
        target = self._folder / f"step-{step}"
        ends = itertools.accumulate(tensor.nbytes for tensor in state.values())
        file_numbers = {name: 1 + end // FILE_BYTES for name, end in zip(state, ends, strict=True)}
        try:
            with files.atomic_folder(target) as folder:
                writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers)
                dcp.save(state, storage_writer=writer, no_dist=True)
                sums = {path.name: _checksum(path) for path in sorted(folder.iterdir())}
                manifest = {"format": FORMAT, "step": step, "crc32": sums, "run": run}
                (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))
        except (OSError, dcp.CheckpointException) as error:
            raise RollwiseError(f"cannot write {target}: {_cause(error)}") from None
        for _, old in self._existing()[: -self._keep]:
            files.remove_folder(old)

    def _existing(self) -> list[tuple[int, Path]]:
        found = ((re.fullmatch(r"step-(\d+)", p.name), p) for p in self._folder.glob("step-*"))
        return sorted((int(match[1]), path) for match, path in found if match)


def _verified_manifest(folder: Path) -> dict[str, Any]:
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format"] > FORMAT:
        raise RollwiseError(
            f"{folder} has format {manifest['format']}, and this Rollwise reads up to {FORMAT}; "
            "upgrade it"
        )
    for name, checksum in manifest["crc32"].items():
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} is cut short or altered")
    return manifest


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        return next(iter(error.failures.values()))[0]
    return error
