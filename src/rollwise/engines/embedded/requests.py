"""The engine's units of work: a request, and a row for each of its samples."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollwise.algorithms.distribution import TopKTopP
from rollwise.engines.embedded.endings import Endings
from rollwise.engines.embedded.pages import pages_for
from rollwise.records import Sample, SamplingParams


@dataclass(eq=False)
class Row:
    """An unfinished sample in the decode batch, with the pages of its own keys and values."""

    sample: Sample
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # their twins, if there is a window pool
    state_slot: int = 0  # for Gated DeltaNet layers; 0 unless the row is running
    unread: int = 0  # steps that the device was given, and whose tokens the host has not seen
    may_have_run_on: bool = False  # past its last token, since only the host sees a stop string


@dataclass(eq=False)
class Extension:
    """The tokens of a sequence that follow its cached prefix, and where their results go."""

    tokens: tuple[int, ...]
    start: int  # the length of the prefix
    pages: list[int]  # of the whole sequence
    page_to_copy: int | None = None  # into the page in which the prefix ends
    window_pages: list[int] = field(default_factory=list)  # the twins of these two
    window_page_to_copy: int | None = None
    state_from: int = 0  # the state slot that holds the prefix's state
    state_to: int = 0
    snapshots: dict[int, int] = field(default_factory=dict)  # state slots, by sequence length

    @property
    def end(self) -> int:
        """The length of the whole sequence."""
        return self.start + len(self.tokens)

    @property
    def tables(self) -> tuple[list[int], list[int]]:
        """The page table and its twin, which is the same table if there is no window pool."""
        return self.pages, self.window_pages or self.pages


@dataclass(eq=False)
class Request:
    """Samples of one prompt, which are scheduled together and share the prompt's pages."""

    prompt: Sequence[int]
    rows: list[Row]
    sampling: SamplingParams
    done: asyncio.Future[None]  # cancelled when the caller gives up
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)  # their twins, if there is a window pool
    trunk_length: int = field(init=False)  # the tokens in those pages
    extension: Extension | None = None  # its prefill, if there is a prefix cache

    def __post_init__(self) -> None:
        self.trunk_length = len(self.prompt) - 1  # the last token is each row's first input

    @property
    def top_k_top_p(self) -> TopKTopP:
        """The sampling settings that all requests of one decode batch must share."""
        return TopKTopP(self.sampling.top_k, self.sampling.top_p)

    @property
    def first_offset(self) -> int:
        """Where the prompt's last token lies, counted from the start of a row's own pages."""
        return len(self.prompt) - 1 - self.trunk_length

    def inputs(self, row: Row) -> tuple[int, ...]:
        """Return the row's sequence without its last token, which is the next step's input."""
        return (*self.prompt, *row.sample.token_ids)[:-1]

    def length(self, row: Row, steps: int = 0) -> int:
        """Return the row's length after its unread steps and `steps` more, if none ends it."""
        return min(len(row.sample.token_ids) + row.unread + steps, self.sampling.max_tokens)

    def pages_needed(self, steps: int) -> list[tuple["Request | Row", int]]:
        """Return how many pages the trunk, and then each row, needs for `steps` more tokens."""
        offset = self.first_offset
        own = ((row, pages_for(offset + self.length(row, steps))) for row in self.rows)
        return [(self, pages_for(self.trunk_length)), *own]

    def remaining(self, row: Row) -> int:
        """Return how many tokens the row may still sample after its unread steps."""
        return self.sampling.max_tokens - self.length(row)

    def count_prefill(self) -> None:
        """Add the tokens that admitting the request has cost to its first sample's counts."""
        if self.extension:
            tokens = len(self.extension.tokens)
        else:
            tokens = self.trunk_length + sum(len(row.sample.token_ids) for row in self.rows)
        self.rows[0].sample.counts["prefill_tokens"] += tokens

    def record(
        self, row: Row, tokens: list[int], logprobs: list[float], version: int, endings: Endings
    ) -> None:
        """Append the tokens to the row's sample, up to the end of the turn, and set `finish`."""
        sample = row.sample
        stop = self.sampling.stop
        turn_so_far = sample.token_ids[sample.turn_start() :] if stop else []
        end = endings.find(turn_so_far, tokens, stop)
        sample.extend(tokens[:end], logprobs[:end], version)
        if end:
            sample.finish = "stop"
            row.may_have_run_on = tokens[end - 1] not in endings.eos_ids
        elif len(sample.token_ids) >= self.sampling.max_tokens:
            sample.finish = "length"
