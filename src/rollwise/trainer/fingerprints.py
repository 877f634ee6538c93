"""Hashes of the code, data and weights that a run's settings name, compared on resuming."""

import contextlib
import hashlib
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollwise.checkpoints.record import ARCHITECTURE, BASE_WEIGHTS, PROMPTS, Fingerprint
from rollwise.checkpoints.weight_hash import hash_weights
from rollwise.config import Config
from rollwise.config.base import name_of
from rollwise.data.columns import plain_name
from rollwise.rollout.inputs import Inputs
from rollwise.trainer.code import live, named, syntax

if TYPE_CHECKING:
    from rollwise.model.loading import ModelFiles

_SIZES = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads")


def of_inputs(config: Config, inputs: Inputs, files: "ModelFiles") -> dict[str, Fingerprint]:
    """Return the fingerprints of a run's data and model, under the names that a refusal shows."""
    shape = [getattr(files.config, name, None) for name in _SIZES + _HEADS]
    found = {
        PROMPTS: {"content": inputs.train.fingerprint[:16]},
        ARCHITECTURE: {"content": syntax.digest(shape)},
    }
    if config.lora:  # otherwise a checkpoint holds all the weights
        weights = hash_weights(files.name)
        found[BASE_WEIGHTS] = {"content": weights} if weights else {}
    if config.episode.environment and not inputs.host.has_step:  # its methods are tools
        found["the tools' schemas"] = {"content": syntax.digest(inputs.host.schemas)}
    return found | _of_columns(config, inputs)


def of_code(config: Config) -> dict[str, Fingerprint]:
    """Return the fingerprints of the user's functions. Call it when those are imported."""
    return {
        f"the code of {setting}": of_function(function, setting.startswith("episode.tools"))
        for setting, function in _functions(config)
    }


def of_function(function: str | Callable[..., Any], documented: bool = False) -> Fingerprint:
    """Hash a function in each way that is possible, the most exact first.

    With `documented` its docstring counts too, as for a tool, whose docstring the model reads.
    Rollwise's own functions have no hash, so that an upgrade does not end a run.
    """
    if isinstance(function, str):
        found = None if function.startswith("regex:") else named.hash_named(function, documented)
        return {"file": found} if found else {}
    module, _, name = name_of(function).partition(":")
    package, hashes = module.partition(".")[0], {}
    with contextlib.suppress(live.NoSourceError):
        hashes["source"] = live.hash_callable(function, package, documented, from_source=True)
    bytecode = f"bytecode-{sys.implementation.cache_tag}"
    hashes[bytecode] = live.hash_callable(function, package, documented, from_source=False)
    # config.toml gives it by name, and the run may be resumed from there.
    home = sys.modules.get(module)
    file = getattr(home, "__file__", None) or ""
    is_named = getattr(home, name, None) is function and file.endswith(".py")
    if is_named and "source" in hashes and not syntax.is_library(module, file, package):
        hashes["file"] = named.hash_in_file(Path(file), name, package, documented)
    return hashes


def _functions(config: Config) -> Iterator[tuple[str, str | Callable[..., Any]]]:
    for place, part in enumerate(config.reward):
        yield f"reward[{place}]", part.function
    for place, tool in enumerate(config.episode.tools):
        # A JSON schema itself is compared as a setting.
        yield f"episode.tools[{place}]", tool["handler"] if isinstance(tool, dict) else tool
    for name in ("environment", "agent", "parser"):
        if function := getattr(config.episode, name):
            yield f"episode.{name}", function
    yield "algorithm.loss", config.algorithm.loss
    yield "algorithm.advantage", config.algorithm.advantage
    if not config.optim.is_adamw:
        optimizer = config.optim.optimizer
        name = optimizer if isinstance(optimizer, str) else name_of(optimizer)
        if not named.is_installed(name.rpartition(":")[0]):  # upgrading torch must not end a run
            yield "optim.optimizer", optimizer


def _of_columns(config: Config, inputs: Inputs) -> dict[str, Fingerprint]:
    """Hash each column that the run reads. Any other may change, be added or be removed."""
    present = {name for row in inputs.train.examples for name in row.columns}
    wanted = inputs.grader.columns_read | inputs.host.columns_read(present)
    for_teachers = {name for name in present if plain_name(name) in config.data.teacher_only}
    read = present & (wanted | for_teachers | {config.data.teacher_column})
    hashes: dict[str, Any] = defaultdict(hashlib.sha256)
    for number, row in enumerate(inputs.train if read else ()):
        for name in read:
            if (value := _as_read(row.columns.get(name))) is not None:
                hashes[name].update(f"{number} {json.dumps(value)}\n".encode())
    return {
        f"the column {name!r}": {"content": hashes[name].hexdigest()[:16]} if name in hashes else {}
        for name in present
    }


def _as_read(value: Any) -> Any:
    """Return a value in a form that is the same in any file: Arrow adds nulls, and CSV has text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        entries = ([str(key), _as_read(item)] for key, item in value.items())
        return sorted((entry for entry in entries if entry[1] is not None), key=ascii)
    if isinstance(value, list | tuple):
        return [_as_read(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_read, value), key=ascii)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    is_nan = isinstance(value, float) and math.isnan(value)  # a missing value, in pandas
    if value is None or is_nan:
        return None
    if type(value).__module__ in ("builtins", "datetime", "decimal", "uuid"):
        return str(value)
    return live.hash_value(value)  # its text could hold its address
