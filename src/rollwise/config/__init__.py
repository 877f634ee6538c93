"""The settings of a run, validated the same way from TOML, flags and Python."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollwise.config.data import DataConfig
from rollwise.config.engine import EngineConfig
from rollwise.config.keys import flatten, general_key, settings_of
from rollwise.config.rewards import GradingConfig
from rollwise.config.run import (
    CheckpointConfig,
    Config,
    EvalConfig,
    OptimConfig,
    RolloutConfig,
    TrainerConfig,
)
from rollwise.config.teachers import ReferenceConfig, TeacherConfig
from rollwise.errors import RollwiseError

__all__ = [
    "SETTINGS",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "EngineConfig",
    "EvalConfig",
    "GradingConfig",
    "OptimConfig",
    "ReferenceConfig",
    "RolloutConfig",
    "TeacherConfig",
    "TrainerConfig",
    "flatten",
    "from_dotted",
    "general_key",
    "read_toml",
]

SETTINGS = dict(settings_of(Config))


def from_dotted(flat: Mapping[str, Any]) -> Config:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        table = nested
        for part in tables:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise RollwiseError(f"{key}: {part} is given both as a value and as a table")
        table[name] = value
    return Config(**nested)


def read_toml(path: Path) -> dict[str, Any]:
    """The file's settings, under dotted keys."""
    try:
        return flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise RollwiseError(f"cannot read the config {path}: {error}") from None
