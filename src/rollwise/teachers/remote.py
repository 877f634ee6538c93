"""A teacher that a server runs, reached over HTTP."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from rollwise.config import TeacherConfig
from rollwise.engines.vllm.client import Client, ServerError
from rollwise.engines.vllm.completions import BadReplyError
from rollwise.engines.vllm.scoring import COMPLETIONS, ECHO, GENERATE, Completions
from rollwise.records import Sample, Scores
from rollwise.utils.log import log
from rollwise.utils.retries import backoff, retry

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
TRANSIENT_STATUSES = (None, 408, 429, 500, 502, 503, 504)  # None: no answer at all
PROBE = [0, 1, 2]


def split_url(url: str) -> tuple[str, Completions]:
    """Return the server's base URL, and the scoring API that the end of `url` selects."""
    url = url.rstrip("/")
    api = GENERATE if url.endswith(GENERATE.route) else COMPLETIONS
    return url.removesuffix(api.route), api


class RemoteTeacher:
    """Gets a served model's log-probabilities of the student's tokens.

    Token ids from `known_ids` on only pad the student's vocabulary, and are never sent.
    """

    def __init__(
        self, client: Client, api: Completions, config: TeacherConfig, known_ids: int
    ) -> None:
        self.client, self.model = client, config.served_name or ""
        self._api, self._config, self._known_ids = api, config, known_ids
        self._k = config.top_k if config.chosen_mode == "topk" else 0
        self._slots = asyncio.Semaphore(config.concurrency)
        self._has_warned = False

    async def check(self, longest: int) -> None:
        """Find the served model, and check that it can score a sequence of `longest` tokens."""
        try:
            listed = {model["id"]: model for model in (await self.client.get("/v1/models"))["data"]}
            self.model = self.model or next(iter(listed))
        except (LookupError, TypeError, StopIteration):
            raise self.client.error("answered /v1/models with no list of models") from None
        # The server always generates one token after those that it scores.
        if (room := listed.get(self.model, {}).get("max_model_len")) and room <= longest:
            raise self.client.error(
                f"has room for {room} tokens, and the longest prompt and response need "
                f"{longest + 1}; start it with --max-model-len {longest + 1}"
            )
        try:
            await self._ask(PROBE, 1)
        except ServerError as error:
            if self._api is not COMPLETIONS or self._k or error.status not in (200, 400, 422):
                raise
            self._api = ECHO  # the server is not vLLM, so try the OpenAI API's `echo`
            await self._ask(PROBE, 1)

    async def score(self, prompt: Sequence[int], response: Sequence[int]) -> Scores:
        """Return the teacher's scores, with one entry for each token of `response`.

        The entries from the first padding id on are meaningless, and the learner does not use them.
        """
        async with self._slots:
            # An id outside a server's vocabulary can crash it.
            readable = np.minimum([*prompt, *response], self._known_ids - 1).astype(int).tolist()
            return await self._ask_with_retries(readable, len(prompt))

    async def score_sample(self, prompt: Sequence[int], sample: Sample) -> Scores:
        """Return scores for all of a sample's `token_ids`, with one request for each of its leaves.

        The forks' indices must count through `prompt`. A token that follows nothing gets zeros.
        """
        if not sample.forks:
            return await self.score(prompt, sample.token_ids)
        tokens, tree = np.array([*prompt, *sample.token_ids]), sample.tree(prompt)
        is_wanted = np.arange(len(tokens)) >= len(prompt)
        # For each token, its row among all the replies' rows. Row 0 has the zeros.
        rows = np.zeros(len(tokens), np.int64)
        replies: list[Scores] = []
        rows_so_far = 1
        for leaf in tree.leaves():  # in turn, so that only one sequence is held at a time
            path = np.concatenate([np.arange(part.start, part.stop) for part in tree.path(leaf)])
            new = path[1:][is_wanted[path[1:]]]  # which are the last of the path
            if len(new):
                context = tokens[path[: -len(new)]].tolist()
                replies.append(await self.score(context, tokens[new].tolist()))
                is_wanted[new], rows[new] = False, rows_so_far + np.arange(len(new))
                rows_so_far += len(new)
        return _after_a_row_of_zeros(replies).at(rows[len(prompt) :])

    async def _ask_with_retries(self, tokens: list[int], first: int) -> Scores:
        """Retry until the teacher's timeout, which gives its server time to restart."""
        deadline = time.monotonic() + self._config.timeout
        scores = await retry(
            lambda: self._ask(tokens, first),
            backoff(FIRST_PAUSE, LONGEST_PAUSE, deadline),
            catch=ServerError,
            is_transient=self._is_transient,
            before_pause=self._warn_once,
        )
        self._has_warned = False
        return scores

    def _is_transient(self, error: ServerError) -> bool:
        self.client.check_alive()  # a launched server that has exited will not come back
        return error.status in TRANSIENT_STATUSES

    def _warn_once(self, error: ServerError) -> None:
        if not self._has_warned:
            log.warning("%s\nRetrying for up to %g s.", error, self._config.timeout)
        self._has_warned = True

    async def _ask(self, tokens: list[int], first: int) -> Scores:
        """Score `tokens[first:]` with one request."""
        api = self._api
        try:
            reply = await self.client.post(api.route, api.body(self.model, tokens, self._k))
            return api.parse(reply, tokens, first, self._k)
        except ServerError as error:
            if error.status == 404:
                raise ServerError(f"{error}\n{api.if_missing}", 404) from None
            raise
        except BadReplyError as error:
            raise self.client.bad_reply(api.route, reply, error) from None


def _after_a_row_of_zeros(parts: Sequence[Scores]) -> Scores:
    """Join the scores, with a token before them whose scores are all 0."""
    columns = zip(
        *((part.logprobs, part.top_ids, part.top_logprobs) for part in parts), strict=True
    )
    return Scores(*(np.concatenate([np.zeros_like(arrays[0][:1]), *arrays]) for arrays in columns))
