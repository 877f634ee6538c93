"""The plain data that travels between the parts of a run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rollwise.utils.reasoning import split
from rollwise.utils.token_tree import Fork as Fork
from rollwise.utils.token_tree import TokenTree

if TYPE_CHECKING:
    import numpy as np

Messages = list[dict[str, Any]]
Metrics = dict[str, float | None]
ENVIRONMENT = "environment"  # the name of its part of the reward
NO_EXPERT = -1  # in the routes of a token that the model has not read


@dataclass(frozen=True)
class Prompt:
    """A row's prompt, with the row's columns."""

    content: str | Messages  # as the file has it
    token_ids: list[int]  # as the model sees it
    columns: Mapping[str, Any] = field(default_factory=dict)
    text: str = ""  # after the chat template, with its special tokens
    # By teacher, for those that are given another prompt than the student.
    teacher_token_ids: Mapping[str, list[int]] = field(default_factory=dict)

    @property
    def question(self) -> str:
        """The text, or the last message."""
        return self.content if isinstance(self.content, str) else self.content[-1]["content"]

    @property
    def messages(self) -> Messages:
        """The messages, or the text as one from the user."""
        if isinstance(self.content, str):
            return [{"role": "user", "content": self.content}]
        return self.content


@dataclass(frozen=True)
class SamplingParams:
    """How a response is drawn.

    The logits are divided by the temperature, then cut to the top k, then to the top p.
    Temperature 0 is greedy.
    """

    max_tokens: int  # of the whole response, with all its turns
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scores:
    """A remote teacher's log-probabilities for a sample, at temperature 1."""

    logprobs: "np.ndarray"  # [tokens]
    top_ids: "np.ndarray"  # [tokens, k]
    top_logprobs: "np.ndarray"  # [tokens, k]

    def at(self, tokens: "slice | np.ndarray") -> "Scores":
        """Return the scores of some of the tokens."""
        return Scores(self.logprobs[tokens], self.top_ids[tokens], self.top_logprobs[tokens])


class _Unset(float):
    """The advantage 0 of a new sample, which can be told from a 0 that was assigned."""


_UNSET = _Unset()


@dataclass
class Sample:
    """One response, or one episode.

    `token_ids`, `logprobs`, `loss_mask` and `versions` have one entry for each token.

    An episode is a tree. The lists hold each of its tokens once, in the order in which they were
    added, and a token follows the one before it unless one of `forks` says otherwise.
    """

    seed: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # the sampler's
    loss_mask: list[bool] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # updates that the sampler's weights had seen
    sampling: SamplingParams | None = None  # None if the text was given, and not sampled
    # "length", "turns" and "time" are limits, and "error" is a failure of an episode's code.
    finish: Literal["stop", "length", "turns", "time", "error"] | None = None
    text: str = ""  # for rewards and people; never encoded again
    reasoning: str = ""  # the part of `text` in which the model thinks
    final: str = ""  # the rest, which is empty if the reasoning never ends
    messages: Messages = field(default_factory=list)  # an episode's turns, after the prompt
    rewards: dict[str, float | None] = field(default_factory=dict)  # the parts, before weighting
    reward: float | None = None
    failure: str | None = None  # of a reward function, or of an episode's code
    counts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # episodes'
    graded: bool = False  # whether the rewards have seen it
    advantage: "float | Sequence[float] | np.ndarray" = _UNSET  # for all tokens, or for each
    ignored: bool = False  # left out of the loss, and of the counts that average it
    routes: "np.ndarray | None" = None  # experts, [prompt + tokens - 1, layers, k]
    scores: dict[str, Scores] = field(default_factory=dict)  # of remote teachers, by their names
    forks: list[Fork] = field(default_factory=list)  # in the order of their starts
    turn_rewards: list[float] = field(default_factory=list)  # an environment's, one for each step

    def __post_init__(self) -> None:
        if self.text and not (self.reasoning or self.final):
            self.set_text(self.text)

    def set_text(self, text: str, opened: str = "") -> None:
        """Keep the text and its two parts. `opened` is a reasoning tag left open before it."""
        self.text = text
        self.reasoning, self.final = split(text, opened)

    @property
    def own_tokens(self) -> int:
        """The number of tokens that the model wrote itself."""
        return sum(self.loss_mask)

    @property
    def has_advantage(self) -> bool:
        """Whether `advantage` has been set. Until then it is 0."""
        return not isinstance(self.advantage, _Unset)

    def extend(self, token_ids: list[int], logprobs: list[float], version: int) -> None:
        """Append tokens that the model sampled."""
        if not any(self.loss_mask):  # what the model read first is as old as what it wrote first
            self.versions = [version] * len(self.token_ids)
        self.token_ids += token_ids
        self.logprobs += logprobs
        self.loss_mask += [True] * len(token_ids)
        self.versions += [version] * len(token_ids)

    @property
    def routed_tokens(self) -> int:
        """The number of tokens, the prompt's included, whose experts are known."""
        return 0 if self.routes is None else len(self.routes)

    def add_routes(self, routes: "np.ndarray") -> None:
        """Append the experts of further tokens."""
        import numpy as np

        self.routes = routes if self.routes is None else np.concatenate([self.routes, routes])

    def observe(self, token_ids: list[int]) -> None:
        """Append tokens that the model only reads, and let it go on."""
        self.token_ids += token_ids
        self.logprobs += [0.0] * len(token_ids)
        self.loss_mask += [False] * len(token_ids)
        self.versions += (self.versions[-1:] or [0]) * len(token_ids)
        self.finish = None

    def turn_start(self) -> int:
        """Return the index of the first token of the model's latest turn."""
        last_fork = self.forks[-1].start if self.forks else 0
        since_fork = self.loss_mask[last_fork:]
        if all(since_fork):
            return last_fork
        tokens_in_turn = since_fork[::-1].index(False)
        return len(self.loss_mask) - tokens_in_turn

    def tree(self, prompt_ids: Sized) -> TokenTree:
        """Return which token follows which, by their indices in `prompt_ids + token_ids`."""
        return TokenTree(len(prompt_ids), len(self.token_ids), self.forks)

    def path(self, prompt_ids: Sequence[int], index: int | None = None) -> list[int]:
        """Return the ids of the sequence that ends at `index` of `prompt_ids + token_ids`.

        By default it ends with the token that was added last.
        """
        tokens = [*prompt_ids, *self.token_ids]
        ids: list[int] = []
        for part in self.tree(prompt_ids).path(len(tokens) - 1 if index is None else index):
            ids += tokens[part.start : part.stop]
        return ids

    def sequences(self, prompt_ids: Sequence[int]) -> list[list[int]]:
        """Return the ids of every sequence from a root to a leaf. Without forks there is one."""
        return [self.path(prompt_ids, leaf) for leaf in self.tree(prompt_ids).leaves()]

    def add_turn(
        self, prompt_ids: Sequence[int], context_ids: Sequence[int], turn: "Sample"
    ) -> None:
        """Add `turn`, a fresh sample that an engine has generated after `context_ids`.

        The episode goes on from the longest prefix of the context that it has, with a fork if that
        is not where it ends, and observes the rest. It takes over the turn's `finish`, and adds
        its `counts` and routes. The context need not begin with the prompt.
        """
        for name, count in turn.counts.items():
            self.counts[name] += count
        if turn.token_ids:
            tokens, tree = [*prompt_ids, *self.token_ids], self.tree(prompt_ids)
            after = tree.match(tokens, list(context_ids))
            if after != len(tokens) - 1:
                self.forks.append(Fork(len(self.token_ids), after))
            self.observe(list(context_ids[tree.length_to(after) :]))
            self.extend(turn.token_ids, turn.logprobs, turn.versions[0])
            self.versions[-len(turn.versions) :] = turn.versions  # the weights may change midway
            self.scores = {}  # they lack the new tokens
            if turn.routes is not None:
                self._add_routes_of_last_path(prompt_ids, turn.routes)
        self.finish = turn.finish

    def _add_routes_of_last_path(self, prompt_ids: Sequence[int], routes: "np.ndarray") -> None:
        """Keep the experts of those tokens on the way to the last one that had none yet."""
        import numpy as np

        last = len(prompt_ids) + len(self.token_ids) - 1
        self.add_routes(np.full((last - self.routed_tokens, *routes.shape[1:]), NO_EXPERT, "int16"))
        assert self.routes is not None
        path = self.tree(prompt_ids).path(last)
        inputs = np.concatenate([np.arange(part.start, part.stop) for part in path])[:-1]
        is_new = self.routes[inputs, 0, 0] == NO_EXPERT
        self.routes[inputs[is_new]] = routes[is_new]


def unfinished(samples: Iterable[Sample], max_tokens: int) -> list[Sample]:
    """Return the samples that may still grow. Those at `max_tokens` are marked as cut off."""
    growing = [sample for sample in samples if not sample.finish]
    for sample in growing:
        if len(sample.token_ids) >= max_tokens:
            sample.finish = "length"
    return [sample for sample in growing if not sample.finish]


@dataclass
class Group:
    """The samples of one prompt, which GRPO compares with each other."""

    prompt: Prompt
    samples: list[Sample]
    teachers: tuple[str, ...] = ()  # whose guidance applies, the reference included

    @property
    def is_flat(self) -> bool:
        """Whether its rewards do not tell its samples apart."""
        return len({sample.reward for sample in self.samples} - {None}) < 2

    def with_samples(self, samples: list[Sample]) -> "Group":
        """Return a group of the same prompt and teachers, with these samples."""
        return Group(self.prompt, samples, self.teachers)


@dataclass(frozen=True)
class Result:
    """What `rollwise.train` leaves."""

    output: Path  # the run folder
    model: Path  # the trained model, for `from_pretrained` or `vllm serve`
    metrics: list[Metrics]  # the lines of metrics.jsonl
    adapter: Path | None = None  # with LoRA, for peft; `model` then has it merged in
    best: Path | None = None  # with `checkpoint.best`, that checkpoint
