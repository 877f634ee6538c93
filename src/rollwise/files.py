"""Writing files and folders so that a crash leaves the old one or the new one, never a part."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_PARTIAL, _REMOVED = ".partial", ".removed"


@contextlib.contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` once all of it is on disk."""
    partial = target.with_name(target.name + _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.iterdir(), partial]:
            flush(path)
        if target.exists():
            remove_folder(target)
        partial.rename(target)
        flush(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_atomically(target: Path, text: str) -> None:
    partial = target.with_name(target.name + _PARTIAL)
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(target)


def remove_folder(folder: Path) -> None:
    removed = folder.with_name(folder.name + _REMOVED)
    shutil.rmtree(removed, ignore_errors=True)
    shutil.rmtree(folder.rename(removed))


def remove_leftovers(folder: Path, pattern: str) -> None:
    """Delete the folders matching `pattern` that a crash left half written or half removed."""
    for suffix in (_PARTIAL, _REMOVED):
        for leftover in folder.glob(pattern + suffix):
            shutil.rmtree(leftover)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
