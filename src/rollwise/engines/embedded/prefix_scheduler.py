"""Scheduling with a prefix cache, so that a turn of an episode computes only its new tokens."""

from rollwise.engines import GENERATION_PROMPT
from rollwise.engines.embedded.pages import PAGE, SCRATCH_STATE, pages_for
from rollwise.engines.embedded.prefix_cache import (
    Node,
    PageCache,
    Place,
    Snapshot,
    SnapshotCache,
    Tokens,
    place_of,
)
from rollwise.engines.embedded.requests import Extension, Request
from rollwise.engines.embedded.scheduler import Scheduler
from rollwise.engines.embedded.windows import WindowPool

STATES_PER_ROW = 3  # its own, and two snapshots
MAX_SHARING = 16  # the page tables of a batch list at most this many times the cache's pages


class PrefixScheduler(Scheduler):
    """A scheduler whose requests start from what earlier ones have computed.

    Each request has one row, and its trunk is the full pages of its sequence so far. So the row's
    pages continue the trunk's without a gap, and a later turn can take both as its own trunk.
    """

    def __init__(
        self, pages: int, max_rows: int, windows: WindowPool | None = None, has_states: bool = False
    ) -> None:
        """`has_states` says that the model has Gated DeltaNet layers, and so no window pool."""
        super().__init__(pages, max_rows, windows)
        self.free_states = list(range(max_rows * STATES_PER_ROW, SCRATCH_STATE, -1))
        self.page_cache = PageCache(self.free)
        self.snapshot_cache = SnapshotCache(self.free_states)
        self._has_states = has_states
        self._turns: dict[int, list[Place]] = {}  # each running row's snapshots, by its state slot

    @property
    def spare_pages(self) -> int:
        """The number of pages that are free, or can be evicted."""
        return len(self.free) + len(self.page_cache.unused)

    def rows_per_request(self, prompt_length: int, max_tokens: int) -> int:
        """Return 1 if a sample fits the cache, and 0 if not."""
        # An extension reads its own keys from the cache, so all its pages have twins at first.
        capacity = min(self.capacity, self.windows.capacity) if self.windows else self.capacity
        return int(pages_for(prompt_length - 1 + max_tokens) <= capacity)

    def preempt(self) -> None:
        """Send the youngest running request back to wait. What it has computed stays cached."""
        self._keep(self.running[-1])
        super().preempt()

    def retire(self) -> list[Request]:
        """Cache what finished rows hold. Remove and return complete or cancelled requests."""
        for request in self.running:
            if request.rows[0].sample.finish:
                self._keep(request)
        return super().retire()

    def forget(self) -> None:
        """Preempt all requests, and empty the prefix cache."""
        super().forget()
        self.page_cache.clear()
        self.snapshot_cache.clear()

    def _admit(self, request: Request, steps: int, margin: int) -> bool:
        (row,), cache, windows = request.rows, self.page_cache, self.windows
        tokens = request.inputs(row)
        path, matched = cache.match(tokens)
        snapshot, start = None, matched
        if self._has_states:
            snapshot, start = self.snapshot_cache.match(path, tokens, matched)
        elif windows:
            start = windows.longest_prefix([node.page for node in path[1:]], matched)
        pages, page_to_copy = self._reusable(path, start)

        trunk_pages = len(tokens) // PAGE
        needed = pages_for(len(request.prompt) - 1 + request.length(row, steps))
        missing = needed - len(pages)
        revived = sum(page in cache.unused for page in pages)
        # Rows never share their own pages, so those add the cache's size once more at most.
        listed = trunk_pages + sum(len(other.pages) for other in self.running) + self.capacity
        if missing + revived + margin > self.spare_pages or listed > MAX_SHARING * self.capacity:
            return False
        if windows and needed - windows.first_page(start) + margin > windows.spare_pages:
            return False

        cache.hold(pages)
        pages += [cache.take() for _ in range(missing)]
        request.trunk_length = trunk_pages * PAGE
        request.pages, row.pages = pages[:trunk_pages], pages[trunk_pages:]
        # The prefill has yet to run, but it runs before that of any request that matches these.
        path = cache.insert(tokens, pages)
        extension = request.extension = Extension(tokens[start:], start, pages, page_to_copy)
        if windows:
            extension.window_page_to_copy = page_to_copy and windows.twins[page_to_copy]
            windows.supersede(pages[: windows.first_page(start)])
            windows.cover(request, start)
            extension.window_pages = request.window_pages + row.window_pages
        if self._has_states:
            self._plan_states(request, path, tokens, matched, snapshot)
        return True

    def _reusable(self, path: list[Node], length: int) -> tuple[list[int], int | None]:
        """Return the pages that give a sequence its first `length` tokens, and one to copy.

        A partly matching page is copied, unless the sequence can simply append to it.
        """
        full_pages, rest = divmod(length, PAGE)
        pages = [node.page for node in path[1 : full_pages + 1]]
        if not rest:
            return pages, None
        last = path[full_pages + 1]
        if len(last.tokens) == rest and not self.page_cache.users[last.page]:
            return [*pages, last.page], None
        return pages, last.page

    def _plan_states(
        self,
        request: Request,
        path: list[Node],
        tokens: Tokens,
        matched: int,
        resumed: Snapshot | None,
    ) -> None:
        """Give the row its state slot, and choose where its prefill leaves snapshots.

        One is near the prompt's end, for a history that will drop this turn's reasoning. Another is
        where the prompt parts from the cached ones, since the next prompt may part there too.
        """
        (row,), extension, cache = request.rows, request.extension, self.snapshot_cache
        assert extension
        near_end = len(request.prompt) - GENERATION_PROMPT
        lengths = sorted({n for n in (matched, near_end) if extension.start < n <= near_end})
        if resumed:
            extension.state_from = resumed.slot
            if lengths:
                cache.supersede(resumed.turn)
        row.state_slot = extension.state_to = cache.take()
        turn = self._turns[row.state_slot] = []
        for length in lengths:
            if (place := place_of(path, tokens, length)) not in cache.snapshots:
                extension.snapshots[length] = cache.take()
                cache.add(place, extension.snapshots[length], turn)

    def _keep(self, request: Request) -> None:
        """Add a row's sampled tokens to the cache, and make its state slot a snapshot."""
        if request.done.done():  # its caller may have changed the sample since
            return
        (row,) = request.rows
        tokens = request.inputs(row)
        path = self.page_cache.insert(tokens, request.pages + row.pages)
        if self._has_states and tokens and not row.may_have_run_on:
            place = place_of(path, tokens, len(tokens))
            if place not in self.snapshot_cache.snapshots:
                self.snapshot_cache.add(place, row.state_slot, self._turns[row.state_slot])
                row.state_slot = SCRATCH_STATE

    def _take_page(self) -> int:
        return self.page_cache.take()

    def _give_back(self, pages: list[int]) -> None:
        self.page_cache.release(pages)
