"""Finding an undamaged checkpoint, and loading it on any number of ranks.

A checkpoint is safetensors files and a JSON manifest with their checksums. It holds no pickles.
"""

import concurrent.futures
import itertools
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from rollwise.checkpoints import manifests
from rollwise.checkpoints.record import Record
from rollwise.errors import DamagedCheckpointError, RollwiseError
from rollwise.utils import files
from rollwise.utils.log import log

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")

_WEIGHTS = "model."  # begins the names of the weights, as "optim." does those of the optimizer


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint, and what its manifest says."""

    folder: Path
    step: int
    run: Record
    bad_steps: int = 0  # consecutive steps, up to this one, whose gradient was not finite
    position: dict[str, int] = field(default_factory=dict)  # how far the run is in its data
    dtype: str | None = None  # the precision that the run computed in, if it was recorded
    unverified: dict[str, int] = field(default_factory=dict)  # checksums left to the ranks, by file

    def damage_in_share(self, rank: int, ranks: int) -> str | None:
        """Verify one rank's share of the unverified files, and return what is wrong with them.

        Files are named by the rank that wrote them, so a rank gets mostly those that it will load.
        """
        names = sorted(self.unverified)
        share = names[len(names) * rank // ranks : len(names) * (rank + 1) // ranks]
        try:
            _verify(self.folder, {name: self.unverified[name] for name in share})
        except (OSError, ValueError) as fault:
            return f"{self.folder} is damaged: {fault}"
        return None

    def load_into(self, state: dict[str, Tensor]) -> None:
        """Fill the tensors of `state` in place. A sharded tensor reads only its own shard."""
        reader = dcp.HuggingFaceStorageReader(str(self.folder))
        try:
            dcp.load(state, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise RollwiseError(f"{self.folder} does not fit this model: {cause(error)}") from None

    def has_optimizer_state(self) -> bool:
        """Return whether it has more than weights. A user's optimizer may have no state yet."""
        metadata = dcp.HuggingFaceStorageReader(str(self.folder)).read_metadata()
        return any(not name.startswith(_WEIGHTS) for name in metadata.state_dict_metadata)

    def weight_shapes(self) -> dict[str, torch.Size]:
        """Return the shapes of the trained parameters, under the model's names for them."""
        metadata = dcp.HuggingFaceStorageReader(str(self.folder)).read_metadata()
        return {
            name.removeprefix(_WEIGHTS): stored.size
            for name, stored in metadata.state_dict_metadata.items()
            if name.startswith(_WEIGHTS) and isinstance(stored, dcp.TensorStorageMetadata)
        }

    def load_weights_into(self, weights: dict[str, Tensor]) -> None:
        """Fill `weights`, by parameter name, with the master weights. Read no optimizer state."""
        self.load_into({_WEIGHTS + name: weight for name, weight in weights.items()})


def open_checkpoint(folder: Path, ranks: int = 1) -> Checkpoint:
    """Verify the checksums of the checkpoint in `folder`, which may have any name.

    If several `ranks` are to load it, that is left to them, since they read much faster together.
    """
    if not folder.is_dir():
        raise DamagedCheckpointError(f"there is no checkpoint at {folder}: no such folder")
    try:
        manifest = _manifest_with_all_files(folder)
        if ranks == 1:
            _verify(folder, manifest["crc32"])
        return Checkpoint(
            folder,
            step=manifest["step"],
            run=manifest["run"],
            bad_steps=manifest.get("bad_steps", 0),
            position=manifest.get("position", {}),
            dtype=manifest.get("dtype"),
            unverified={} if ranks == 1 else manifest["crc32"],
        )
    except (OSError, ValueError, KeyError, TypeError) as fault:
        raise DamagedCheckpointError(f"{folder} is damaged: {fault}") from None


def newest_checkpoint(
    folder: Path, ranks: int = 1, damaged: Mapping[Path, str] | None = None
) -> Checkpoint | None:
    """Return the newest whole checkpoint in `folder`, or None if it has no checkpoint at all.

    A warning names each damaged one that is passed over. Nothing on disk changes. `ranks` is as in
    `open_checkpoint`, and `damaged` has what the ranks have found wrong so far, by checkpoint.
    """
    faults = []
    for step, path in reversed(manifests.existing(folder)):
        if damaged and path in damaged:
            faults.append(damaged[path])
            continue
        try:
            found = open_checkpoint(path, ranks)
        except DamagedCheckpointError as fault:
            faults.append(str(fault))
            continue
        for message in faults:
            log.warning(f"{message}. Using step {step} instead.")
        return found
    if faults:
        raise RollwiseError("no whole checkpoint to resume from. " + "; ".join(faults))
    return None


class Checkpoints:
    """The `checkpoints/` folder of the run that this process trains."""

    def __init__(
        self, folder: Path, ranks: int = 1, damaged: Mapping[Path, str] | None = None
    ) -> None:
        """Delete what a crash left half written or half removed in `folder`.

        The other arguments are those of `newest_checkpoint`.
        """
        self._folder, self._ranks, self._damaged = folder, ranks, damaged
        files.remove_leftovers(folder, "step-*")

    def latest(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, or None if there is no checkpoint at all."""
        return newest_checkpoint(self._folder, self._ranks, self._damaged)

    def set_aside_after(self, step: int) -> None:
        """Rename the damaged checkpoints that a resumed run has passed over."""
        for later, folder in manifests.existing(self._folder):
            if later > step:
                names = (folder.with_suffix(f".damaged-{n}") for n in itertools.count(1))
                folder.rename(next(name for name in names if not name.exists()))


def _manifest_with_all_files(folder: Path) -> dict[str, Any]:
    manifest = manifests.read(folder)
    expected = manifest["crc32"]
    if strangers := {path.name for path in folder.glob("*.safetensors")} - set(expected):
        raise ValueError(f"{min(strangers)} does not belong to it")  # the reader would load it
    for name in expected:
        (folder / name).stat()
    return manifest


def _verify(folder: Path, expected: Mapping[str, int]) -> None:
    with concurrent.futures.ThreadPoolExecutor() as threads:
        found = threads.map(checksum, [folder / name for name in expected])
        for name, crc in zip(expected, found, strict=True):
            if crc != expected[name]:
                raise ValueError(f"{name} is cut short or altered")


def checksum(path: Path) -> int:
    """Return the CRC-32 of a file."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def cause(error: BaseException) -> BaseException:
    """Return the first rank's own error if torch has wrapped it, and otherwise `error`."""
    if isinstance(error, dcp.CheckpointException):
        return next(iter(error.failures.values()))[0]
    return error
