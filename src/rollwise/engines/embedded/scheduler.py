"""Continuous batching: which requests run next, and which pages and state slots they hold."""

from collections import deque

from rollwise.algorithms.distribution import TopKTopP
from rollwise.engines.embedded.requests import Request, Row

PAGE = 64  # tokens
SCRATCH_PAGE = 0  # idle rows write here; it is never handed out
SCRATCH_STATE = 0  # the same among the state slots


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return -(-tokens // PAGE)


class Scheduler:
    """Admits requests first come, first served, and hands out the pages of the KV cache.

    When pages run out, the youngest request is preempted, and recomputed later. Only requests with
    the same top-k and top-p run together. There is a state slot for each of `max_rows` rows.
    """

    def __init__(self, pages: int, max_rows: int) -> None:
        self.capacity = pages
        self.max_rows = max_rows
        self.free = list(range(pages, SCRATCH_PAGE, -1))
        self.free_states = list(range(max_rows, SCRATCH_STATE, -1))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._top_k_top_p: TopKTopP | None = None  # of the running requests

    @property
    def spare_pages(self) -> int:
        """The number of pages that can be handed out."""
        return len(self.free)

    def rows_per_request(self, prompt_length: int, max_tokens: int) -> int:
        """Return the most samples of one prompt that can always finish together."""
        fitting = (self.capacity - pages_for(prompt_length - 1)) // pages_for(max_tokens)
        return min(fitting, self.max_rows)

    def has_room(self, steps: int) -> bool:
        """Return whether all running requests can grow by `steps` tokens with no preemption."""
        return sum(self._missing(request, steps) for request in self.running) <= self.spare_pages

    def schedule(self, steps: int) -> list[Request]:
        """Reserve pages for `steps` more tokens, and admit the waiting requests that fit.

        Return the admitted requests, which need a prefill.
        """
        while not self.has_room(steps):
            self.preempt()
        for request in self.running:
            self._grow(request, steps)

        if self.waiting and not self.running:
            self._switch_to(self.waiting[0].top_k_top_p)
        admitted = []
        rows = sum(len(request.rows) for request in self.running)
        while self.waiting and rows + len(self.waiting[0].rows) <= self.max_rows:
            if self.waiting[0].top_k_top_p != self._top_k_top_p:
                break  # nothing overtakes it, so the batch drains and its turn comes
            # A spare page for each running row keeps a request from being preempted right away.
            if not self._admit(self.waiting[0], steps, margin=rows):
                break
            request = self.waiting.popleft()
            self.running.append(request)
            admitted.append(request)
            rows += len(request.rows)
        return admitted

    def preempt(self) -> None:
        """Send the youngest running request back to wait. It keeps nothing but its tokens."""
        youngest = self.running.pop()
        self._release(youngest)
        self.waiting.appendleft(youngest)
        self.preemptions += 1

    def forget(self) -> None:
        """Drop all that has been computed, as is needed when the weights change."""
        while self.running:
            self.preempt()

    def retire(self) -> list[Request]:
        """Free what finished rows hold. Remove and return complete or cancelled requests."""
        for request in self.running:
            for row in request.rows:
                if row.sample.finish:
                    self._release_row(row)
            request.rows = [row for row in request.rows if not row.sample.finish]
        finished = [r for r in (*self.running, *self.waiting) if not r.rows or r.done.done()]
        if finished:
            gone = set(finished)
            self.running = [request for request in self.running if request not in gone]
            self.waiting = deque(request for request in self.waiting if request not in gone)
        for request in finished:
            self._release(request)
        return finished

    def _switch_to(self, top_k_top_p: TopKTopP) -> None:
        """Move the waiting requests with these settings to the front, to run as one batch.

        This happens only when the settings change. Requests that arrive later queue at the back,
        so none starves.
        """
        if top_k_top_p != self._top_k_top_p:
            self._top_k_top_p = top_k_top_p
            self.waiting = deque(sorted(self.waiting, key=lambda r: r.top_k_top_p != top_k_top_p))

    def _admit(self, request: Request, steps: int, margin: int) -> bool:
        """Give a request its pages and state slots, unless that leaves under `margin` pages."""
        if self._missing(request, steps) + margin > self.spare_pages:
            return False
        self._grow(request, steps)
        for row in request.rows:
            row.state_slot = self.free_states.pop()
        return True

    def _needs(self, request: Request, steps: int) -> list[tuple[Request | Row, int]]:
        trunk, offset = (request, pages_for(request.trunk_length)), request.first_offset
        own = ((row, pages_for(offset + request.length(row, steps))) for row in request.rows)
        return [trunk, *own]

    def _missing(self, request: Request, steps: int) -> int:
        return sum(max(0, need - len(owner.pages)) for owner, need in self._needs(request, steps))

    def _grow(self, request: Request, steps: int) -> None:
        for owner, need in self._needs(request, steps):
            while len(owner.pages) < need:
                owner.pages.append(self._take_page())

    def _take_page(self) -> int:
        return self.free.pop()

    def _release(self, request: Request) -> None:
        for row in request.rows:
            self._release_row(row)
        self._give_back(request.pages)

    def _release_row(self, row: Row) -> None:
        self._give_back(row.pages)
        if row.state_slot != SCRATCH_STATE:
            self.free_states.append(row.state_slot)
            row.state_slot = SCRATCH_STATE

    def _give_back(self, pages: list[int]) -> None:
        self.free += pages
        pages.clear()
