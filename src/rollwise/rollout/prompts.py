"""A run's rows as prompts for its model."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rollwise.config import Config
from rollwise.config.data import InMemory
from rollwise.data.chat import Chat
from rollwise.data.prompts import PromptSet, encode
from rollwise.data.store import Rows
from rollwise.errors import RollwiseError
from rollwise.records import Prompt
from rollwise.rollout.inputs import Inputs
from rollwise.teachers.prompts import check_lengths, with_teacher_prompts
from rollwise.utils.log import log
from rollwise.utils.text import printable

if TYPE_CHECKING:
    from rollwise.model.loading import ModelFiles

SHOWN_CHARACTERS = 1200  # of the first prompt


class Prompts:
    """The training and held-out prompts that fit the model, and the means to encode others."""

    def __init__(
        self, config: Config, inputs: Inputs, model: "ModelFiles", any_rows: bool = False
    ) -> None:
        """With `any_rows`, other rows than the config's may come, so `longest` is the limit."""
        self._config, self._inputs, self._vocabulary = config, inputs, model.config.vocab_size
        self._context = model.context_length
        self._room = (self._context or 2**40) - config.rollout.max_tokens
        self._limit = min(config.data.max_prompt_tokens, self._room)
        # Runs of format 1 did not look for a template in a processor's files.
        use_template = not (config.data.legacy_prompts and model.template_is_processors)
        self.chat = Chat(model.tokenizer, config.data, inputs.host.schemas, use_template)
        self._has_shown_one = False

        self.train = self._fitting(inputs.train) if inputs.train else None
        self.held_out = {name: self._fitting(rows) for name, rows in inputs.held_out.items()}
        sets = [prompts for prompts in (self.train, *self.held_out.values()) if prompts]
        self.longest = self.longest_for_teachers = 0  # in tokens
        if self.train:
            self.longest_for_teachers = check_lengths(self.train, config, self.chat, self._room)
        # An environment's first observation may add to a prompt, up to the limit.
        if config.episode.environment:
            self._require_room(config.data.max_prompt_tokens, "an environment")
        if any_rows or config.episode.environment or config.episode.agent or not sets:
            self._require_room(1, "any data")
            self.longest = self._limit
        else:
            self.longest = max(prompts.longest for prompts in sets)

    def describe(self) -> None:
        """Say what was left out of the config's rows, and show the first prompt."""
        inputs, limit = self._inputs, self._config.data.max_prompt_tokens
        every = [(inputs.train, self.train)]
        every += [(rows, self.held_out[name]) for name, rows in inputs.held_out.items()]
        for rows, prompts in every:
            if rows.replies:
                log.info(
                    f"Took the closing assistant reply out of {rows.replies:,} of the "
                    f"{len(rows):,} prompts in {rows.name}. For the model to continue it instead, "
                    "set data.template_args.continue_final_message = true."
                )
            if prompts and prompts.dropped:
                log.info(
                    f"Dropped {prompts.dropped:,} of the {len(rows):,} prompts in {rows.name}: "
                    f"they are longer than data.max_prompt_tokens ({limit})."
                )
        if first := next((prompts for _, prompts in every if prompts), None):
            self._show_once(first.take([0])[0])

    def read(self, records: Iterable[Mapping[str, Any]]) -> Rows:
        """Check rows that were passed from Python, as those of a file are checked."""
        if isinstance(records, Mapping | str) or not isinstance(records, Iterable):
            raise RollwiseError('expected a list of rows, such as [{"prompt": "Hello"}]')
        return Rows([InMemory(records)], self._config.data)

    def encode(self, rows: Rows) -> list[Prompt]:
        """Return a prompt for each row. One that is too long is an error, since none is dropped."""
        for row in rows.examples:
            self.chat.check_nothing_dropped(row)
        listed = [rows[index] for index in range(len(rows))]
        for row in listed:  # before tokenizing, which a huge prompt makes slow
            if self.chat.is_far_over(row, self.longest):
                raise self._too_long(row.where)
        prompts = encode(listed, self.chat, self._vocabulary)
        for row, prompt in zip(listed, prompts, strict=True):
            if len(prompt.token_ids) > self.longest:
                raise self._too_long(row.where)
        self._show_once(prompts[0])
        return prompts

    def for_teachers(self, prompt: Prompt, names: Iterable[str]) -> Prompt:
        """Return `prompt` with the token ids of those teachers that have a prompt of their own."""
        active = self._config.active_teachers()
        teachers = {name: active[name] for name in names}
        return with_teacher_prompts(prompt, teachers, self.chat, self._room, self._vocabulary)

    def _too_long(self, where: str) -> RollwiseError:
        return RollwiseError(
            f"{where}: the prompt has more than {self.longest:,} tokens, which is "
            "what data.max_prompt_tokens and the model's context leave"
        )

    def _fitting(self, rows: Rows) -> PromptSet:
        limit = self._config.data.max_prompt_tokens
        prompts = PromptSet(rows, self.chat, limit, self._room, self._vocabulary)
        self._require_room(prompts.longest, rows.name)
        return prompts

    def _require_room(self, length: int, source: str) -> None:
        if length > self._room:
            raise RollwiseError(
                f"the longest prompt in {source} ({length} tokens) plus rollout.max_tokens "
                f"({self._config.rollout.max_tokens}) is more than the model's context of "
                f"{self._context}; lower rollout.max_tokens or data.max_prompt_tokens"
            )

    def _show_once(self, prompt: Prompt) -> None:
        """Each line is set off, so that nothing in a prompt can pass for a line of our own."""
        if self._has_shown_one or self._config.episode.agent:  # which writes its own prompts
            return
        self._has_shown_one = True
        text, half = prompt.text, SHOWN_CHARACTERS // 2
        if (left_out := len(text) - SHOWN_CHARACTERS) > 0:
            text = printable(text)  # a key is only hidden while it is whole
            text = f"{text[:half]}\n[... {left_out:,} more characters ...]\n{text[-half:]}"
        heading = f"The first prompt, as the model sees it ({len(prompt.token_ids):,} tokens):"
        log.info("\n  | ".join([heading, *text.split("\n")]))
