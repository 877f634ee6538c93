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
from rollwise.utils.snapshot import read_source
from rollwise.utils.text import printable


def find(spec: str | Callable[..., Any]) -> Callable[..., Any]:
    """Return what `file.py:name` or `module:name` names. A callable stands for itself."""
    if not isinstance(spec, str):
        return spec
    source, _, name = spec.rpartition(":")
    if not source:
        raise RollwiseError(f"{spec!r} is not of the form file.py:name or module:name")
    try:
        if source.endswith(".py"):
            module = _import_file(source)
        else:
            module = __import__(source, fromlist=[name])
    except RollwiseError:
        raise
    except (Exception, SystemExit) as error:
        raise RollwiseError(f"cannot import {source}:\n{traceback_of(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise RollwiseError(f"{source} has no function named {name!r}")
    return function


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `function` names, or all of them if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def class_made_by(factory: Callable[..., Any]) -> type | None:
    """Return the class that `factory` is, or is a `functools.partial` of. A function has none."""
    while isinstance(factory, functools.partial):
        factory = factory.func
    return factory if isinstance(factory, type) else None


def method_signature(kind: type, name: str) -> inspect.Signature:
    """Return the signature that a method has on an instance of the class, so without `self`."""
    is_plain = inspect.isfunction(found := inspect.getattr_static(kind, name))
    return inspect.signature(found.__get__(kind) if is_plain else getattr(kind, name))


@contextlib.contextmanager
def blamed(what: str, *passing: type[Exception]) -> Iterator[None]:
    """Turn an exception or a `sys.exit()` in the block into an error that names `what`.

    Exceptions of the types in `passing` go on as they are.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, (RollwiseError, *passing)):
            raise
        raise RollwiseError(f"{what} failed:\n{traceback_of(error)}") from None


def traceback_of(error: BaseException) -> str:
    """Format `error` for showing: without our own frames, and with keys hidden."""
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]), "<frozen")
    link: traceback.TracebackException | None = report
    while link:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(ours)]
        link = link.__cause__ or link.__context__
    return printable("".join(report.format()).rstrip())


def _import_file(name: str) -> Any:
    path = Path(name).resolve()
    try:
        content = read_source(path)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise RollwiseError(f"the file {name} does not exist") from None
    return _import_once(path, content)


@functools.cache  # so that functions of one file share its state, until the file changes
def _import_once(path: Path, content: bytes) -> Any:
    sys.path.append(str(path.parent))  # it may import the files beside it
    spec = importlib.util.spec_from_file_location(f"rollwise_user_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(content, path, "exec"), vars(module))
    return module
