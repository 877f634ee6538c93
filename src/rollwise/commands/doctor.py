"""`rollwise doctor`: a verdict each on hardware, generation, weight sync, sleep and teachers."""

import contextlib
import sys
import time
from collections.abc import Callable
from typing import Any

from rollwise import config
from rollwise.config import Config
from rollwise.errors import RollwiseError
from rollwise.records import Group, Metrics
from rollwise.session.setup import Setup
from rollwise.utils import garbage
from rollwise.utils.event_loop import STOPPING
from rollwise.utils.text import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Count from one to twenty, and then explain why the sky is blue."
BEFORE_LOADING = ("devices", "versions", "layout", "memory")
WITH_MODEL = ("start", "generation", "parity", "sync", "sleep", "teachers")
VERDICT_WIDTH, NAME_WIDTH = 9, 12
SAMPLES, TOKENS, SLEEP_CYCLES = 4, 16, 3


@garbage.collected()
def run(settings: dict[str, Any]) -> None:
    """Check a run's settings on this hardware. It uses neither the run's data nor its folder."""
    with contextlib.ExitStack() as stack:
        checks = Checks(_without_data(config.from_dotted({"model": MODEL} | settings)), stack)
        healthy = True
        for name in BEFORE_LOADING + WITH_MODEL:
            if healthy:
                healthy = _verdict(getattr(checks, name))
            else:
                _show("not run", name)
        if not healthy:
            raise RollwiseError("a check failed")


class Checks:
    """Each check returns what it found, or None if it does not apply, or raises."""

    def __init__(self, settings: Config, stack: contextlib.ExitStack) -> None:
        self._config, self._stack = settings, stack
        self._groups: list[Group] = []

    def devices(self) -> str:
        """Read the settings, and take the run's devices without loading anything on them."""
        self._setup = self._stack.enter_context(Setup(self._config, any_rows=True))
        from rollwise.commands.hardware import Hardware

        self._empty_devices = self._stack.enter_context(contextlib.ExitStack())
        self._hardware = Hardware(self._setup, self._empty_devices)
        return "\n".join(self._hardware.devices())

    def versions(self) -> str:
        """Compare torch and NCCL among the ranks, and with vLLM's."""
        return "\n".join(self._hardware.versions())

    def layout(self) -> str:
        """Say where each part of the run goes."""
        return "\n".join(self._hardware.layout())

    def memory(self) -> str:
        """Estimate what each device needs."""
        return "\n".join(self._hardware.memory())

    def start(self) -> str:
        """Load the learner and the engine, with as much memory as the run would take."""
        self._empty_devices.close()
        setup = self._setup
        from rollwise.distributed.worker import Worker
        from rollwise.session.session import Session

        self._loop, self._session = setup.loop, self._stack.enter_context(Session(setup))
        runtime = self._session.internal.runtime
        fast = self._loop.run(runtime.workers.one(0, Worker.takes_fast_path))
        device, path = runtime.accelerator, "fast" if fast else "plain"
        engine = self._config.engine.kind
        return f"{engine} engine, {device.device}, {device.dtype_name}, {path} path"

    def generation(self) -> str:
        """Sample from every replica or rank."""
        self._groups = self._sample()
        samples = [sample for group in self._groups for sample in group.samples]
        return f"{len(samples)} samples, {sum(len(s.token_ids) for s in samples)} tokens"

    def parity(self) -> str:
        """Compare the sampler's log-probabilities with the learner's."""
        limit = self._session.internal.runtime.max_logprob_gap
        return f"logprob_gap {self._gap(self._groups):.2g}, limit {limit:g}"

    def sync(self) -> str:
        """Sample from changed weights. The learner must agree, which stale ones would not allow."""
        from rollwise.distributed.verification import TABLES, planted, syncing_afterwards

        runtime, loop, step = self._session.internal.runtime, self._loop, self._session.step
        change = contextlib.AsyncExitStack()

        async def plant() -> None:
            await change.enter_async_context(syncing_afterwards(lambda: runtime.resync(step)))
            await change.enter_async_context(planted(runtime.workers, TABLES))
            await runtime.resync(step)

        # A server that we attach to must get its true weights back, whatever stops the check.
        with loop.stopping_on(STOPPING):
            try:
                loop.run(plant())
                gap = self._gap(self._sample())
            finally:
                began = time.perf_counter()
                loop.finish(change.__aexit__(*sys.exc_info()))
        seconds = time.perf_counter() - began
        return f"logprob_gap {gap:.2g} after a planted change; a sync takes {seconds:.3f} s"

    def sleep(self) -> str | None:
        """Put a colocated vLLM to sleep and wake it, several times."""
        if not self._session.internal.runtime.sleeper:
            return None
        # The last round scores what the last wake sampled.
        gaps = [self._gap(self._sample()) for _ in range(SLEEP_CYCLES + 1)]
        return f"logprob_gap at most {max(gaps):.2g} over {SLEEP_CYCLES} cycles"

    def teachers(self) -> str | None:
        """Have each teacher score fresh samples. Their vocabularies were checked at the start."""
        findings = []
        for name in self._config.active_teachers():
            metrics = self._measure(self._sample(teachers=(name,)))
            kl = metrics["reference_kl" if name == "reference" else "opd_reverse_kl"]
            findings.append(f"reverse KL to {name} {kl:.3g}")
        return ", ".join(findings) or None

    def _sample(self, teachers: tuple[str, ...] = ()) -> list[Group]:
        """Return one group for each replica or rank."""
        settings = self._session.config
        count = max(len(settings.engine.url), settings.engine.dp, settings.trainer.ranks)
        tokens = min(TOKENS, settings.rollout.max_tokens)
        groups = self._session.sample([_row(settings)] * count, samples=SAMPLES, max_tokens=tokens)
        for group in groups:
            group.teachers = teachers
            for sample in group.samples:
                sample.advantage = 1.0
        return groups

    def _measure(self, groups: list[Group]) -> Metrics:
        """Return the metrics of a backward pass, which raises if the gap is over its limit."""
        metrics = self._session.forward_backward(groups)
        self._session.zero_grad()
        self._session.sync_weights()
        return metrics

    def _gap(self, groups: list[Group]) -> float:
        gap = self._measure(groups)["logprob_gap"]
        if gap is None:
            raise RollwiseError("no sampled token could be compared")
        return gap


def _without_data(settings: Config) -> Config:
    """Drop what needs the run's rows. Sleep mode is checked too, unless the settings forbid it."""
    changes = {name: Config.model_fields[name].default for name in ("reward", "eval", "episode")}
    kept = {"max_prompt_tokens", "template_args", "chat", "teacher_column"}
    data = settings.data.model_dump(include=kept)
    changes["data"] = type(settings.data)(**data)
    engine = settings.engine
    launches = engine.kind == "vllm" and not engine.url
    if launches and engine.sleep is None and not settings.rollout.max_lag:
        changes["engine"] = engine.model_copy(update={"sleep": True})
    return settings.model_copy(update=changes)


def _row(settings: Config) -> dict[str, Any]:
    """Return a row that has every column which the teachers need."""
    teachers = settings.active_teachers().values()
    row = {teacher.column: "Be exact." for teacher in teachers if teacher.column}
    if settings.data.teacher_column:
        name, teacher = next(iter(settings.teachers.items()))
        row[settings.data.teacher_column] = (teacher.matches or [name])[0]
    return row | {"prompt": TEXT}


def _verdict(check: Callable[[], str | None]) -> bool:
    began = time.perf_counter()
    try:
        finding = check()
    except RollwiseError as error:
        _show("FAILED", check.__name__, str(error))
        return False
    if finding is None:
        _show("skipped", check.__name__, "not used with these settings")
    else:
        _show("ok", check.__name__, f"{finding} ({time.perf_counter() - began:.1f} s)")
    return True


def _show(verdict: str, name: str, text: str = "") -> None:
    text = printable(text).replace("\n", "\n" + " " * (VERDICT_WIDTH + NAME_WIDTH))
    print(f"{verdict:<{VERDICT_WIDTH}}{name:<{NAME_WIDTH}}{text}".rstrip(), flush=True)
