"""Finding a user's function by name, and showing its failures without our own frames."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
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
        module = _import_file(Path(source)) if is_file else __import__(source, fromlist=[name])
    except Exception as error:
        raise RollwiseError(f"cannot import {source}:\n{traceback_of(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise RollwiseError(f"{source} has no function named {name!r}")
    return function


def traceback_of(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    package = str(Path(__file__).parent)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith((package, "<frozen"))]
    return "".join(report.format()).rstrip()


def _import_file(path: Path) -> Any:
    sys.path.append(str(path.resolve().parent))  # it may import the files beside it
    spec = importlib.util.spec_from_file_location(f"rollwise_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
