"""What a checkpoint says about its run, and how two such records differ."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pydantic_core

from rollwise.config import Config, RewardPart, flatten
from rollwise.config.base import name_of
from rollwise.config.redaction import redact
from rollwise.errors import RollwiseError
from rollwise.records import Metrics

# Changing one of these changes what is learned. The rest say how long, where and how fast.
DEFINING = {"model", "seed", "data", "rollout", "episode", "algorithm", "lora", "optim"}
DEFINING_FOR_TEACHERS = (
    "model",
    "weight",
    "chosen_mode",
    "divergence",
    "top_k",
    "student",
    "prompt_column",
    "hint_column",
)
ROUTING_FOR_TEACHERS = ("matches", "served_name")
MOVABLE = {
    "data": {"train", "eval"},  # prompts are compared by content
    "episode": {"timeout", "workers", "host", "port"},
}
FUNCTIONS = (
    "episode.tools",
    "episode.environment",
    "episode.agent",
    "episode.parser",
    "algorithm.loss",
    "algorithm.advantage",
    "optim.optimizer",
)
SHAPING = ("lora.", "optim.optimizer")  # these decide which tensors a checkpoint has
PROMPTS, ARCHITECTURE = "the training prompts", "the model's architecture"
BASE_WEIGHTS = "the base model's weights"
_HASHED = "sha256:"

Fingerprint = dict[str, str]  # hashes of one thing, by how they were made, the most exact first
Change = dict[str, Any]  # `what` changed, and for a plain setting what it `was` and is `now`


@dataclass(frozen=True)
class Record:
    """What a run was trained with. A checkpoint's manifest stores it under the key `run`."""

    settings: dict[str, Any]  # those that decide what is learned
    fingerprints: dict[str, Fingerprint]  # of its code, data and model
    defaults: dict[str, Any]  # what the run began with, for settings that were not given
    changes: list[Change] = field(default_factory=list)  # accepted, each with its first `step`
    complete: bool = True  # if False, what the record lacks is unknown, and so is no change
    unlogged: Metrics | None = None  # the step's line, if metrics.jsonl could not take it
    origin: dict[str, Any] = field(default_factory=dict)  # see `ModelFiles.origin`

    def require_same_state(self, settings: dict[str, Any], where: str) -> None:
        """Refuse `settings` under which this run's tensors would mean something else."""
        for change in replace(self, settings=settings).changes_since(self):
            if change["what"].startswith(SHAPING):
                raise RollwiseError(
                    f"{where} was trained with {change['what']} = {change.get('was')!r}, "
                    f"and now it is {change.get('now')!r}"
                )

    def changes_since(self, earlier: "Record") -> list[Change]:
        """Return what differs from an earlier record."""
        # A setting that is newer than the checkpoint was, in effect, at its default.
        lora: dict[str, Any] = {"lora": {}} if "lora.rank" in earlier.settings else {}
        before = settings_of(Config(model="", **lora)) | earlier.settings
        changes: list[Change] = []
        for key in sorted(before.keys() | self.settings.keys()):
            was, now = before.get(key), self.settings.get(key)
            is_unknown = not earlier.complete and key.endswith(ROUTING_FOR_TEACHERS)
            if was != now and not is_unknown:
                is_hashed = any(str(value).startswith(_HASHED) for value in (was, now))
                if is_hashed:
                    changes.append({"what": key})
                else:
                    changes.append({"what": key, "was": was, "now": now})
        for name in sorted(earlier.fingerprints.keys() | self.fingerprints.keys()):
            is_known = earlier.complete or name in earlier.fingerprints
            if is_known and _differ(earlier.fingerprints.get(name), self.fingerprints.get(name)):
                changes.append({"what": name})
        return changes


def settings_of(config: Config) -> dict[str, Any]:
    """Return the settings that decide what is learned, under dotted keys."""
    # Not as JSON, which would hide a change to anything that looks like an API key.
    settings = flatten(config.model_dump(include=DEFINING, exclude=MOVABLE, exclude_none=True))
    for name, teacher in config.active_teachers().items():  # but no URL: a server may move
        for key in DEFINING_FOR_TEACHERS + ROUTING_FOR_TEACHERS:
            settings[f"{name}.{key}"] = getattr(teacher, key)
    return comparable(settings, [dict(part) for part in config.reward])


def comparable(settings: dict[str, Any], reward: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return settings as plain data, with a hash in place of any value that could be a secret."""
    kept = {}
    for key, value in settings.items():
        if key in FUNCTIONS:
            is_list = isinstance(value, list | tuple)
            kept[key] = list(map(_own_name, value)) if is_list else _own_name(value)
        elif (plain := _plain(value)) != {}:
            kept[key] = plain if redact(plain, key) == plain else _hashed(plain)
    for place, part in enumerate(reward):
        prefix = f"reward[{place}]"
        kept[prefix] = _own_name(part["function"])
        for name, value in part.get("args", {}).items():
            kept[f"{prefix}.args.{name}"] = _hashed(_plain(value))
        for name in part.keys() - {"function", "args", "in_process"}:
            is_default = part[name] == RewardPart.model_fields[name].default
            if name == "weight" or not is_default:
                kept[f"{prefix}.{name}"] = _plain(part[name])
    return kept


def _own_name(function: str | Callable[..., Any] | dict[str, Any]) -> str:
    """Return a function's name without its file. It may move, since its code is compared."""
    if isinstance(function, dict):  # a tool's JSON schema; its handler is compared by its code
        return _hashed(_plain(function | {"handler": None}))
    name = name_of(function)
    return name if name.startswith("regex:") else name.rpartition(":")[2]


def _hashed(plain: Any) -> str:
    return _HASHED + hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=ascii)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return pydantic_core.to_jsonable_python(value)


def _differ(was: Fingerprint | None, now: Fingerprint | None) -> bool:
    """Compare two fingerprints by the most exact method that both have."""
    if was is None or now is None:
        return bool(was or now)
    for method in now:
        if method in was:
            return was[method] != now[method]
    return False
