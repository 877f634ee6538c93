"""All of a run's teachers and its reference model: checking, starting and consulting them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rollwise.config import Config, TeacherConfig
from rollwise.device.accelerator import Accelerator
from rollwise.engines.vllm.client import Client, ServerError
from rollwise.engines.vllm.launch import check_launchable, teacher_launch
from rollwise.engines.vllm.launcher import Launcher
from rollwise.engines.vllm.scoring import COMPLETIONS, Completions
from rollwise.errors import RollwiseError
from rollwise.model.loading import ModelFiles, load_tokenizer
from rollwise.records import Fork, Group, Sample
from rollwise.teachers import vocabulary
from rollwise.teachers.prompts import check_prompt_is_kept
from rollwise.teachers.remote import RemoteTeacher, split_url
from rollwise.teachers.routing import route
from rollwise.utils.log import log
from rollwise.utils.tasks import gather


class TeacherPool:
    """All teachers of a run. It checks each one, and holds the clients of the remote ones."""

    def __init__(self, config: Config, student: ModelFiles, longest: int) -> None:
        """`longest` is the longest prompt plus response, in tokens."""
        self._config, self._student, self._known_ids = config, student, student.known_ids
        self._longest, self._members = longest, config.active_teachers()
        self._files: dict[str, ModelFiles] = {}
        self._remote: dict[str, RemoteTeacher] = {}

    async def open(
        self, accelerator: Accelerator, launcher: Launcher, placement: Mapping[str, list[str]]
    ) -> dict[str, ModelFiles]:
        """Check every teacher, and launch those that have devices. Returns the local ones."""
        for name, member in self._members.items():
            if member.url:
                base, way = split_url(member.url)
                client = Client.to_url(name, base, member.timeout, member.api_key_env)
                launcher.stack.push_async_callback(client.close)
                await self._check_server(name, member, self._add_remote(name, client, way))
            else:
                self._check_files(name, member)
        for name, devices in placement.items():
            member, files = self._members[name], self._files[name]
            command, context = self._command(member), self._longest + 1
            launch = teacher_launch(member, command, files, accelerator, devices, context)
            log.info(f"Starting vLLM for {name}, which can take minutes.")
            client = await launcher.start(f"vLLM {name}", launch, member.timeout)
            self._add_remote(name, client, COMPLETIONS)
        return {name: files for name, files in self._files.items() if name not in self._remote}

    async def wait_until_up(self) -> None:
        """Wait for the launched teachers, and check them."""
        for teacher in self._remote.values():
            if teacher.client.process:
                await teacher.client.wait_until_up(self._config.engine.start_timeout)
                await teacher.check(self._longest)

    def names_for(self, columns: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the teacher of a row with these columns, and the reference model."""
        chosen = (route(self._config, columns), "reference")
        return tuple(name for name in self._members if name in chosen)

    async def score(self, group: Group) -> None:
        """Get the scores of the group's remote teachers, for the samples that lack them.

        It also refuses a group that one of its teachers, remote or local, could not read.
        """
        check_prompt_is_kept(group)

        async def ask(name: str, sample: Sample) -> None:
            prompt = group.prompt.teacher_token_ids.get(name, group.prompt.token_ids)
            shift = len(prompt) - len(group.prompt.token_ids)
            forks = [Fork(start, after + shift) for start, after in sample.forks]
            as_seen = dataclasses.replace(sample, forks=forks)
            sample.scores[name] = await self._remote[name].score_sample(prompt, as_seen)

        remote = [name for name in group.teachers if name in self._remote]
        requests = []
        for name in remote:
            requests += [ask(name, sample) for sample in group.samples if name not in sample.scores]
        await gather(requests)

    def _add_remote(self, name: str, client: Client, way: Completions) -> RemoteTeacher:
        member = self._members[name]
        self._remote[name] = RemoteTeacher(client, way, member, self._known_ids)
        return self._remote[name]

    def _command(self, member: TeacherConfig) -> tuple[str, ...]:
        return member.command or self._config.engine.command

    def _check_files(self, name: str, member: TeacherConfig) -> None:
        # The run may have the only copy of the student's starting point that is left.
        if member.student or member.model == self._config.model:
            files = self._student
        else:
            files = ModelFiles.open(str(member.model), self._student.trusted)
        self._files[name] = files
        if not member.is_local and not files.is_plain:
            raise RollwiseError(
                f"{name}: vLLM cannot serve a checkpoint or an adapter. Run `rollwise export "
                f"{member.model} --output DIR`, and set {name}.model to that folder"
            )
        self._check_tokenizer(name, files.tokenizer)
        if files.config.vocab_size < self._known_ids:
            raise RollwiseError(
                f"{name} has {files.config.vocab_size} token ids, and the student {self._known_ids}"
            )
        needed = self._longest + (not member.is_local)
        if files.context_length and files.context_length < needed:
            raise RollwiseError(
                f"{name} has a context of {files.context_length} tokens, and the longest prompt "
                f"and response need {needed}"
            )
        if not member.is_local:
            check_launchable(name, self._command(member), member.tp, files.config)

    def _check_tokenizer(self, name: str, tokenizer: Any) -> None:
        vocabulary.compare_tokenizers(name, self._student.tokenizer, tokenizer)
        self._compare_turn_ends(name, vocabulary.turn_end(tokenizer))

    async def _check_server(self, name: str, member: TeacherConfig, teacher: RemoteTeacher) -> None:
        await teacher.check(self._longest)
        if member.tokenizer:
            self._check_tokenizer(name, load_tokenizer(member.tokenizer, self._student.trusted))
            return
        asked = (teacher.client, teacher.model, self._student.tokenizer)
        try:
            await vocabulary.compare_with_server(*asked)
        except ServerError as error:
            advice = f"To check its vocabulary another way, set {name}.tokenizer."
            raise RollwiseError(f"{error}\n{advice}") from None
        self._compare_turn_ends(name, await vocabulary.served_turn_end(*asked))

    def _compare_turn_ends(self, name: str, theirs: int | None) -> None:
        tokenizer = self._student.tokenizer
        ours = vocabulary.turn_end(tokenizer)
        if None not in (ours, theirs) and ours != theirs:
            log.warning(
                f"the student ends a turn with {tokenizer.decode([ours])!r} and {name} "
                f"with {tokenizer.decode([theirs])!r}. It will teach the student not to stop, "
                "unless the student's generation_config.json lists both as EOS."
            )
