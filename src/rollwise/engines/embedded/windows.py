"""The window pool: a second, smaller set of pages, for the layers with a sliding window.

A page has a twin in that pool only while some row's window reaches it. Each page table has a twin
too, which lists the scratch page for the tokens that have left the window.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence

from rollwise.engines import GENERATION_PROMPT
from rollwise.engines.embedded.pages import PAGE, SCRATCH_PAGE, pages_for
from rollwise.engines.embedded.requests import Request, Row


def pages_per_window(window: int) -> int:
    """Return the most pages that a window touches, with a page of room for the bursts ahead."""
    return pages_for(window + PAGE) + 1


class WindowPool:
    """Gives twins to the pages within the windows of running rows.

    A page keeps its twin until another needs it, so that a prefix cache can go on from there.
    """

    def __init__(self, pages: int, window: int) -> None:
        """`window` is the widest of the layers that use this pool, in tokens."""
        self.capacity, self.window = pages, window
        self.free = list(range(pages, SCRATCH_PAGE, -1))
        self.twins: dict[int, int] = {}  # by page
        self.users: Counter[int] = Counter()  # of each page's twin
        self.unused: OrderedDict[int, None] = OrderedDict()  # pages, first to lose their twin first

    @property
    def spare_pages(self) -> int:
        """The number of twins that can be handed out."""
        return len(self.free) + len(self.unused)

    def first_page(self, position: int) -> int:
        """Return the index of the first page that the token at this position of a table sees."""
        return max(0, position + 1 - self.window) // PAGE

    def missing(self, request: Request, steps: int) -> int:
        """Return how many more twins the request needs to grow by `steps` tokens."""
        needs = request.pages_needed(steps)
        return sum(
            max(0, need - max(first, len(owner.window_pages)))
            for (owner, need), (_, first) in zip(needs, self._first_pages(request), strict=True)
        )

    def cover(self, request: Request, position: int | None = None) -> None:
        """Give twins to the request's new pages, as far as the token at `position` sees them.

        By default that is each row's next input.
        """
        for owner, first in self._first_pages(request, position):
            for index in range(len(owner.window_pages), len(owner.pages)):
                is_seen = index >= first
                owner.window_pages.append(
                    self._hold(owner.pages[index]) if is_seen else SCRATCH_PAGE
                )

    def slide(self, request: Request) -> None:
        """Release the twins that the request's rows no longer see."""
        for owner, first in self._first_pages(request):
            for index in reversed(range(min(first, len(owner.window_pages)))):
                if owner.window_pages[index] == SCRATCH_PAGE:
                    break
                owner.window_pages[index] = SCRATCH_PAGE
                self._release(owner.pages[index])
                if not self._ends_prompt(request, owner, index):
                    self.supersede([owner.pages[index]])

    def release(self, owner: Request | Row) -> None:
        """Release the twins of a trunk's or a row's pages."""
        for page, twin in zip(owner.pages, owner.window_pages, strict=True):
            if twin != SCRATCH_PAGE:
                self._release(page)
        owner.window_pages.clear()

    def supersede(self, pages: Sequence[int]) -> None:
        """Have these pages lose their twins first, since their sequence has gone far past them."""
        for page in pages:
            if page in self.unused:
                self.unused.move_to_end(page, last=False)

    def longest_prefix(self, pages: Sequence[int], length: int) -> int:
        """Return the length of the longest prefix, up to `length`, whose last window has twins."""
        while True:
            seen = range(self.first_page(length), pages_for(length))
            lost = [index for index in seen if pages[index] not in self.twins]
            if not lost:
                return length
            length = lost[0] * PAGE

    def _first_pages(
        self, request: Request, position: int | None = None
    ) -> Iterator[tuple[Request | Row, int]]:
        """Yield the trunk and then each row, with the first of its pages that is still seen."""
        positions = [len(request.prompt) - 1 + len(row.sample.token_ids) for row in request.rows]
        if position is not None:
            positions = [position] * len(positions)
        yield request, self.first_page(min(positions))
        for row, own in zip(request.rows, positions, strict=True):
            yield row, self.first_page(own - request.trunk_length)

    def _ends_prompt(self, request: Request, owner: Request | Row, index: int) -> bool:
        """Return whether a later turn needs this page, if it rewrites this turn's reply."""
        end = len(request.prompt) - (0 if owner is request else request.trunk_length)
        return self.first_page(end - GENERATION_PROMPT) <= index < pages_for(end)

    def _hold(self, page: int) -> int:
        """Add a user to the page's twin, and return the twin. A page without one gets one."""
        if page not in self.twins:
            if not self.free:
                self.free.append(self.twins.pop(self.unused.popitem(last=False)[0]))
            self.twins[page] = self.free.pop()
        self.unused.pop(page, None)
        self.users[page] += 1
        return self.twins[page]

    def _release(self, page: int) -> None:
        self.users[page] -= 1
        if not self.users[page]:
            self.unused[page] = None
