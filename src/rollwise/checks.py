"""The checks of `rollwise doctor`. Each returns what it found, or raises."""

import contextlib
import time
from pathlib import Path

from rollwise import accelerator, proof
from rollwise.config import Config
from rollwise.errors import RollwiseError
from rollwise.model.loading import ModelFiles
from rollwise.pair import Pair
from rollwise.records import Group, Prompt, Sample
from rollwise.tasks import gather

TEXT = "Count from one to twenty, and then explain why the sky is blue."
SAMPLES, TOKENS, SLEEP_CYCLES = 4, 16, 3


class Checks:
    def __init__(self, config: Config, logs: Path, stack: contextlib.AsyncExitStack) -> None:
        launches = config.engine.kind == "vllm" and not config.engine.url
        if launches and config.engine.sleep is None and not config.rollout.max_lag:
            engine = config.engine.model_copy(update={"sleep": True})
            config = config.model_copy(update={"engine": engine})
        self._config, self._logs, self._stack = config, logs, stack
        self._groups: list[Group] = []

    async def start(self) -> str:
        config, device = self._config, accelerator.for_run(self._config)
        files = ModelFiles.open(config.model)
        self._prompt = Prompt(TEXT, files.tokenizer(TEXT).input_ids)
        # As much memory as the run would take, as far as the model's context allows.
        room = (files.context_length or 2**30) - config.rollout.max_tokens
        longest = max(min(config.data.max_prompt_tokens, room), len(self._prompt.token_ids))
        self._pair = Pair(config, files, device, longest, print, self._stack)
        await self._pair.start(self._logs)
        path = "fast" if self._pair.learner.policy.fit.fast else "plain"
        return f"{config.engine.kind} engine, {device.device}, {device.dtype_name}, {path} path"

    async def generation(self) -> str:
        self._groups = await self._generate()
        samples = [sample for group in self._groups for sample in group.samples]
        return f"{len(samples)} samples, {sum(len(s.token_ids) for s in samples)} tokens"

    async def parity(self) -> str:
        async with self._pair.learners_turn():
            gap = self._gap(self._groups)
        await self._pair.sync(0)
        return f"logprob_gap {gap:.2g}, limit {self._pair.learner.max_logprob_gap:g}"

    async def sync(self) -> str:
        """Sample from changed weights. The learner must agree, which stale ones would not allow."""
        learner = self._pair.learner
        with proof.planted(proof.vocabulary_tables(learner), lambda weight: weight.flip(0)):
            await self._pair.sync(0)
            groups = await self._generate()
            async with self._pair.learners_turn():
                gap = self._gap(groups)
        await self._pair.sync(0)
        began = time.perf_counter()
        await self._pair.sync(0)
        seconds = time.perf_counter() - began
        return f"logprob_gap {gap:.2g} after a planted change; a sync takes {seconds:.3f} s"

    async def sleep(self) -> str | None:
        if not self._pair.takes_turns:
            return None
        gaps = []
        for _ in range(SLEEP_CYCLES + 1):  # the last turn scores what the last wake sampled
            groups = await self._generate()
            async with self._pair.learners_turn():
                gaps.append(self._gap(groups))
            await self._pair.sync(0)
        return f"logprob_gap at most {max(gaps):.2g} over {SLEEP_CYCLES} cycles"

    async def teachers(self) -> str | None:
        """Each one scores fresh samples. Their vocabularies were checked at the start."""
        findings = []
        for name in self._config.guides():
            groups = await self._generate()
            for group in groups:
                group.teachers = (name,)
                await self._pair.teachers.score(group)
            async with self._pair.learners_turn():
                metrics = self._pair.learner.backward(groups, version=0)
                self._pair.learner.optimizer.zero_grad()
            await self._pair.sync(0)
            kl = metrics["reference_kl" if name == "reference" else "opd_reverse_kl"]
            findings.append(f"reverse KL to {name} {kl:.3g}")
        return ", ".join(findings) or None

    async def _generate(self) -> list[Group]:
        """One group for each replica."""
        engine, rollout = self._config.engine, self._config.rollout
        groups = [
            Group(self._prompt, [Sample(SAMPLES * i + j, advantage=1.0) for j in range(SAMPLES)])
            for i in range(len(engine.url) or engine.dp)
        ]
        sampling = (min(TOKENS, rollout.max_tokens), rollout.temperature)
        generate = self._pair.engine.generate
        await gather(generate(g.prompt.token_ids, g.samples, *sampling) for g in groups)
        return groups

    def _gap(self, groups: list[Group]) -> float:
        learner = self._pair.learner
        gap = learner.backward(groups, version=0)["logprob_gap"]
        learner.optimizer.zero_grad()
        if gap is None or not gap <= learner.max_logprob_gap:
            raise RollwiseError(
                f"sampler and learner differ by {gap} per token; "
                f"the limit is {learner.max_logprob_gap:g}"
            )
        return gap
