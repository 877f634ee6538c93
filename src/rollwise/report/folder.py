"""The run folder and its logs."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import tomli_w

from rollwise import files
from rollwise.errors import RollwiseError
from rollwise.records import Group, Metrics

MARKER = ".rollwise"  # says that the files here are ours to replace
METRICS, SAMPLES, EVAL_SAMPLES = "metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"
LOGS = (METRICS, SAMPLES, EVAL_SAMPLES)


class RunFolder:
    """Entering it locks it against a second run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.model = path / "checkpoints", path / "model"
        self._config = path / "config.toml"
        self._lock = filelock.FileLock(path / f"{MARKER}.lock", thread_local=False)

    def __enter__(self) -> Self:
        ours = [self._config, self.checkpoints, self.model, *(self.path / log for log in LOGS)]
        if not (self.path / MARKER).exists() and (taken := [p for p in ours if p.exists()]):
            raise RollwiseError(
                f"{self.path} is not a run folder, and a run would overwrite {taken[0]}; "
                "choose another output"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise RollwiseError(f"another run is writing to {self.path}") from None
        (self.path / MARKER).touch()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def write_config(self, settings: dict[str, Any]) -> None:
        files.write_atomically(self._config, tomli_w.dumps(settings))

    def rewind(self, step: int) -> bool:
        """Move what was logged after `step` to `discarded-*`. Returns whether there was any."""
        moved = False
        for path in (self.path / log for log in LOGS if (self.path / log).exists()):
            with path.open("r+b") as file:
                end = 0
                for line in file:
                    if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                        break
                    end += len(line)
                file.seek(end)
                if rest := file.read():
                    with path.with_name(f"discarded-{path.name}").open("ab") as discarded:
                        discarded.write(rest.removesuffix(b"\n") + b"\n")
                    file.truncate(end)
                    moved = True
        return moved

    def log_metrics(self, metrics: Metrics) -> None:
        finite = {k: v if v is None or math.isfinite(v) else None for k, v in metrics.items()}
        self._append(METRICS, [finite])

    def log_samples(self, step: int, groups: Sequence[Group], log: str = SAMPLES) -> None:
        self._append(
            log,
            (
                {
                    "step": step,
                    "prompt": group.prompt.content,
                    "response": sample.text,
                    "reward": sample.reward,
                    "advantage": sample.advantage,
                    "finish": sample.finish,
                }
                for group in groups
                for sample in group.samples
            ),
        )

    def read(self, log: str) -> Iterator[dict[str, Any]]:
        with (self.path / log).open(encoding="utf-8") as file:
            yield from map(json.loads, file)

    def _append(self, log: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / log).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the logs
