"""Finding a user's function by name, and showing its failures without our own frames."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollwise.errors import RollwiseError


def find(spec: str | Callable[..., Any]) -> Callable[..., Any]:
    """What `file.py:name` or `module:name` names. A callable stands for itself."""
    if not isinstance(spec, str):
        return spec
    source, _, name = spec.rpartition(":")
    if not source:
        raise RollwiseError(f"{spec!r} is not of the form file.py:name or module:name")
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise RollwiseError(f"the file {source} does not exist")
    try:
        module = (
            _import_file(Path(source).resolve()) if is_file else __import__(source, fromlist=[name])
        )
    except Exception as error:
        raise RollwiseError(f"cannot import {source}:\n{traceback_of(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise RollwiseError(f"{source} has no function named {name!r}")
    return function


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that `function` names, or all of them if it takes any."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    try:
        yield
    except RollwiseError:
        raise
    except Exception as error:
        raise RollwiseError(f"{what} failed:\n{traceback_of(error)}") from None


def traceback_of(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    package = str(Path(__file__).parent)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith((package, "<frozen"))]
    return "".join(report.format()).rstrip()


def _import_file(path: Path) -> Any:
    return _import_once(path, path.read_bytes())


@functools.cache  # so that functions of one file share its state, until the file changes
def _import_once(path: Path, content: bytes) -> Any:
    sys.path.append(str(path.parent))  # it may import the files beside it
    spec = importlib.util.spec_from_file_location(f"rollwise_user_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(content, path, "exec"), vars(module))
    return module
