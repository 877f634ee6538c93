"""What a forked episode inherits from the import of the user's code, and must not share."""

import contextlib
import fcntl
import gc
import io
import os
import stat
import sys
import threading
from pathlib import Path
from typing import Any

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
        self._read: list[tuple[int, Path]] = []  # the files that the code has open for reading
        self._written: list[Any] = []  # and its file objects that hold back what is written

    def check(self) -> None:
        """Refuse code whose import left something that does not survive a fork, or is shared."""
        if left := self._note_files() or self._left_over():
            raise RollwiseError(
                f"importing the episode's code {left}, which the episodes' processes cannot "
                f"share. {REMEDY}"
            )

    def flush(self) -> None:
        """Write out what the import's files hold back, which would be lost with the process."""
        for file in self._written:
            with contextlib.suppress(OSError, ValueError):  # it may have been closed
                file.flush()

    def separate(self) -> None:
        """Give a new episode its own random numbers, and its own place in each open file."""
        if numpy_random := sys.modules.get("numpy.random"):  # Python's `random` sees to itself
            numpy_random.seed(int.from_bytes(os.urandom(4)))
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()
        for descriptor, path in self._read:
            with contextlib.suppress(OSError), path.open("rb", buffering=0) as own:
                own.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                os.dup2(own.fileno(), descriptor, inheritable=False)

    def _note_files(self) -> str | None:
        """Find the open files. Return the fault, if one is shared as a database would be."""
        buffered = (io.TextIOWrapper, io.BufferedWriter)
        self._written = [item for item in gc.get_objects() if type(item) in buffered]
        self.flush()  # or each episode would write it again
        for file in psutil.Process().open_files():
            if file.fd in self._own or os.path.sameopenfile(file.fd, 2):
                continue
            access = fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE
            if access == os.O_RDWR:
                return f"opened {file.path} for reading and writing"
            if access == os.O_RDONLY:
                self._read.append((file.fd, Path(file.path)))
        return None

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
