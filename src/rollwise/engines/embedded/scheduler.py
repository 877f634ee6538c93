"""Continuous batching: which requests run next, and which pages and state slots they hold."""

from collections import deque
from collections.abc import Sequence

from rollwise.algorithms.distribution import TopKTopP
from rollwise.engines.embedded.pages import SCRATCH_PAGE, SCRATCH_STATE, pages_for
from rollwise.engines.embedded.requests import Request, Row
from rollwise.engines.embedded.windows import WindowPool, pages_per_window


class Scheduler:
    """Admits requests first come, first served, and hands out the pages of the KV cache.

    When pages run out, the youngest request is preempted, and recomputed later. Only requests with
    the same top-k and top-p run together. There is a state slot for each of `max_rows` rows.
    With `windows`, layers with a sliding window have their pages in that pool.
    """

    def __init__(self, pages: int, max_rows: int, windows: WindowPool | None = None) -> None:
        self.windows = windows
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
        trunk, own = pages_for(prompt_length - 1), pages_for(max_tokens)
        fitting = (self.capacity - trunk) // own
        if self.windows:
            most = pages_per_window(self.windows.window)
            fitting = min(fitting, (self.windows.capacity - min(trunk, most)) // min(own, most))
        return min(fitting, self.max_rows)

    def has_room(self, steps: int) -> bool:
        """Return whether all running requests can grow by `steps` tokens with no preemption."""
        return self._fit(self.running, steps)

    def schedule(self, steps: int) -> list[Request]:
        """Reserve pages for `steps` more tokens, and admit the waiting requests that fit.

        Return the admitted requests, which need a prefill.
        """
        if self.windows:
            for request in self.running:
                self.windows.slide(request)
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
        if not self._fit([request], steps, margin):
            return False
        self._grow(request, steps)
        for row in request.rows:
            row.state_slot = self.free_states.pop()
        return True

    def _fit(self, requests: Sequence[Request], steps: int, margin: int = 0) -> bool:
        """Return whether the requests can grow by `steps` tokens, with `margin` pages to spare."""
        needs = (each for request in requests for each in request.pages_needed(steps))
        missing = sum(max(0, need - len(owner.pages)) for owner, need in needs)
        if missing + margin > self.spare_pages:
            return False
        if not (windows := self.windows):
            return True
        twins = sum(windows.missing(request, steps) for request in requests)
        return twins + margin <= windows.spare_pages

    def _grow(self, request: Request, steps: int) -> None:
        for owner, need in request.pages_needed(steps):
            while len(owner.pages) < need:
                owner.pages.append(self._take_page())
        if self.windows:
            self.windows.cover(request)

    def _take_page(self) -> int:
        return self.free.pop()

    def _release(self, request: Request) -> None:
        for row in request.rows:
            self._release_row(row)
        self._release_pages(request)

    def _release_row(self, row: Row) -> None:
        self._release_pages(row)
        if row.state_slot != SCRATCH_STATE:
            self.free_states.append(row.state_slot)
            row.state_slot = SCRATCH_STATE

    def _release_pages(self, owner: Request | Row) -> None:
        if self.windows:
            self.windows.release(owner)
        self._give_back(owner.pages)
        owner.pages.clear()

    def _give_back(self, pages: list[int]) -> None:
        self.free += pages
