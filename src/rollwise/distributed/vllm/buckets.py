"""Cutting a model's weights into buckets of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor

from rollwise.engines.vllm.standalone.rollwise_worker import CHECKSUM_ROW_BYTES, Entry

BUCKET_BYTES = 2**30  # or the largest tensor, if that is larger
_ALIGNMENT = 256
_START = _ALIGNMENT  # of the first tensor, which comes after the stamp


@dataclass
class Bucket:
    """Tensors that travel together, with the place of each in the staging buffer."""

    tensors: list[Tensor] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    used: int = _START  # in bytes
    first: bool = False  # of its sync
    last: bool = False

    @property
    def size(self) -> int:
        """The bytes to send, padded to the whole rows that the checksum needs."""
        return _round_up(self.used, CHECKSUM_ROW_BYTES)


def capacity_for(sizes: Iterable[int]) -> int:
    """Return the bytes of a staging buffer for tensors of these sizes. No tensor is split."""
    aligned = [_round_up(size, _ALIGNMENT) for size in sizes]
    wanted = min(BUCKET_BYTES, sum(aligned))
    return _round_up(_START + max(wanted, *aligned), CHECKSUM_ROW_BYTES)


def fill(weights: Iterable[tuple[str, Tensor]], capacity: int) -> Iterator[Bucket]:
    """Yield the weights in their order, in buckets of at most `capacity` bytes."""
    bucket = Bucket(first=True)
    for name, tensor in weights:
        if bucket.used + tensor.nbytes > capacity:
            yield bucket
            bucket = Bucket()
        dtype = str(tensor.dtype).removeprefix("torch.")
        end = bucket.used + tensor.nbytes
        bucket.entries.append((name, dtype, list(tensor.shape), bucket.used, end))
        bucket.tensors.append(tensor)
        bucket.used = _round_up(end, _ALIGNMENT)
    bucket.last = True
    yield bucket


def _round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit
