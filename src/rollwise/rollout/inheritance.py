"""What a forked episode inherits from the import of the user's code, and must not share."""

import contextlib
import fcntl
import os
import stat
import sys
import threading
from pathlib import Path

import psutil

from rollwise.errors import RollwiseError

REMEDY = (
    "Do that in a class's reset or inside the function, or set episode.workers = 0 to run it in "
    "the training process"
)
_HARMLESS_THREADS = ("tqdm.",)  # by the module of their class


class Inheritance:
    """The state of the fork server. Create it before the user's code is imported."""

    def __init__(self) -> None:
        self._own = _descriptors()
        self._files: list[tuple[int, Path]] = []  # that the user's code has open for reading

    def check(self) -> None:
        """Refuse code whose import left something that does not survive a fork, or is shared."""
        if left := self._left_over():
            raise RollwiseError(
                f"importing the episode's code {left}, which the episodes' processes cannot "
                f"share. {REMEDY}"
            )
        for file in psutil.Process().open_files():
            if fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                self._files.append((file.fd, Path(file.path)))

    def separate(self) -> None:
        """Give a new episode its own random numbers, and its own place in each open file."""
        if numpy_random := sys.modules.get("numpy.random"):  # Python's `random` sees to itself
            numpy_random.seed(int.from_bytes(os.urandom(4)))
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        for descriptor, path in self._files:
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as own:
                own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), descriptor, inheritable=False)

    def _left_over(self) -> str | None:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            return "started CUDA"
        threads = [
            thread.name
            for thread in threading.enumerate()
            if not type(thread).__module__.startswith(_HARMLESS_THREADS)
        ]
        # Some libraries close their connections after a fork, or start their threads again.
        # So it takes a fork to see what is left.
        if (pid := os.fork()) == 0:
            is_connected = any(map(_is_connection, _descriptors() - self._own))
            os._exit(1 if threading.active_count() < len(threads) else 2 if is_connected else 0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == 1:
            return f"started a thread ({threads[-1]})"
        return "opened a connection or a pipe" if status else None


def _descriptors() -> set[int]:
    listed = [int(path.name) for path in Path("/dev/fd").iterdir()]
    return {descriptor for descriptor in listed if _mode(descriptor)}  # not the listing's own


def _is_connection(descriptor: int) -> bool:
    mode = _mode(descriptor)
    is_copy_of_stderr = os.path.sameopenfile(descriptor, 2)
    return (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)) and not is_copy_of_stderr


def _mode(descriptor: int) -> int:
    try:
        return os.fstat(descriptor).st_mode
    except OSError:
        return 0
