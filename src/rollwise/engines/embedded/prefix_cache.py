"""The prefix cache's index: which pages and state slots hold which token sequences.

It holds no tensors. Pages are nodes of a radix tree, as in SGLang, but a page may be partly filled.
A page's tokens never change. One running row at a time may append to them.
"""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from rollwise.engines.embedded.pages import PAGE, SCRATCH_PAGE
from rollwise.utils.token_tree import common_prefix

Tokens = tuple[int, ...]
_BY_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class Node:
    """A page, whose tokens follow those of its parent. Only a full page has children."""

    page: int
    tokens: Tokens
    parent: "Node | None" = field(repr=False)
    children: list["Node"] = field(default_factory=list, repr=False)  # sorted by their tokens

    def closest_child(self, tokens: Tokens) -> tuple["Node | None", int]:
        """Return the child that shares the longest start with `tokens`, and that length."""
        index = bisect.bisect_left(self.children, tokens, key=_BY_TOKENS)
        best, most = None, 0
        for child in self.children[max(0, index - 1) : index + 1]:
            if (length := common_prefix(child.tokens, tokens)) > most:
                best, most = child, length
        return best, most


class PageCache:
    """Counts the users of each page, and keeps unused pages until their space is needed.

    The least recently used page is evicted first. A path is a list of nodes that starts with the
    root, which has no tokens, so `path[n]` holds the n-th page of a sequence, counting from 1.
    """

    def __init__(self, free: list[int]) -> None:
        """Take over the list of free pages."""
        self._free = free
        self.users: Counter[int] = Counter()
        self.nodes: dict[int, Node] = {}  # by page
        self.unused: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._root = Node(SCRATCH_PAGE, (), None)

    def match(self, tokens: Tokens) -> tuple[list[Node], int]:
        """Return the path of the longest cached prefix of `tokens`, and its number of tokens."""
        path, matched = [self._root], 0
        while matched % PAGE == 0:
            child, length = path[-1].closest_child(tokens[matched : matched + PAGE])
            if not child:
                break
            path.append(child)
            matched += length
        return path, matched

    def insert(self, tokens: Tokens, pages: Sequence[int]) -> list[Node]:
        """Note that `pages`, which are in use, hold `tokens`. Return the path of those tokens.

        They replace other pages that hold just the same tokens, since they may have twins in the
        window pool where those have none.
        """
        path = [self._root]
        for start, page in zip(range(0, len(tokens), PAGE), pages, strict=False):
            node = self.nodes.get(page)
            if not (node and node.parent is path[-1] and len(node.tokens) == PAGE):
                node = self._link(path[-1], tokens[start : start + PAGE], page)
            path.append(node)
        return path

    def hold(self, pages: Sequence[int]) -> None:
        """Add a user to each of these cached pages."""
        self.users.update(pages)
        for page in pages:
            self.unused.pop(page, None)

    def take(self) -> int:
        """Return an empty page with one user. If none is free, evict one."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self.unused.popitem(last=False)
            self._unlink(page)
        self.users[page] = 1
        return page

    def release(self, pages: Sequence[int]) -> None:
        """Remove a user from each of a sequence's pages. Its last pages will be evicted first."""
        for page in reversed(pages):
            self.users[page] -= 1
            if self.users[page]:
                continue
            if page in self.nodes:
                self.unused[page] = None
            else:
                self._free.append(page)

    def clear(self) -> None:
        """Forget all tokens. No page may be in use."""
        self._free += self.unused
        self.unused.clear()
        self.nodes.clear()
        self._root = Node(SCRATCH_PAGE, (), None)

    def _link(self, parent: Node, tokens: Tokens, page: int) -> Node:
        """Return a child of `parent` that starts with `tokens`, for `page` to hold them."""
        node, length = parent.closest_child(tokens)
        if node and length == len(tokens) and (node.page == page or length < len(node.tokens)):
            return node
        self._unlink(page)  # it has grown, or its parent was evicted
        if node and length == len(tokens):
            del self.nodes[node.page]
            if node.page in self.unused:
                del self.unused[node.page]
                self._free.append(node.page)
            node.page = page
        else:
            node = Node(page, tokens, parent)
            bisect.insort(parent.children, node, key=_BY_TOKENS)
        self.nodes[page] = node
        return node

    def _unlink(self, page: int) -> None:
        """Take a page out of the tree. Its descendants can no longer match, and so they age out."""
        if (node := self.nodes.pop(page, None)) and node.parent:
            node.parent.children.remove(node)
            node.parent = None


Place = tuple[Node, Tokens]  # where a sequence ends: its last full page, and the tokens after that


def place_of(path: Sequence[Node], tokens: Tokens, length: int) -> Place:
    """Return the place at which the first `length` tokens end."""
    full_pages = length // PAGE
    return path[full_pages], tokens[full_pages * PAGE : length]


class Snapshot(NamedTuple):
    """A state slot that holds the recurrent state after some sequence."""

    slot: int
    turn: list[Place]  # all the snapshots that one request has left


class SnapshotCache:
    """Keeps recurrent states in the slots that no row needs.

    A state cannot be cut back to an earlier token, so a request can go on only from a snapshot.
    """

    def __init__(self, free: list[int]) -> None:
        """Take over the list of free state slots."""
        self._free = free
        self.snapshots: OrderedDict[Place, Snapshot] = OrderedDict()  # least recently used first

    def match(
        self, path: Sequence[Node], tokens: Tokens, limit: int
    ) -> tuple[Snapshot | None, int]:
        """Return the last snapshot within the first `limit` tokens, and its number of tokens."""
        for length in range(limit, 0, -1):
            place = place_of(path, tokens, length)
            if snapshot := self.snapshots.get(place):
                self.snapshots.move_to_end(place)
                return snapshot, length
        return None, 0

    def take(self) -> int:
        """Return a state slot. If none is free, evict a snapshot."""
        return self._free.pop() if self._free else self.snapshots.popitem(last=False)[1].slot

    def add(self, place: Place, slot: int, turn: list[Place]) -> None:
        """Keep `slot` as the snapshot at `place`, which must have none, and as part of `turn`."""
        self.snapshots[place] = Snapshot(slot, turn)
        turn.append(place)

    def supersede(self, turn: Sequence[Place]) -> None:
        """Have a turn's snapshots evicted first, now that its episode has gone on.

        Otherwise quick episodes would push out the only snapshots of those that wait for a tool.
        """
        for place in turn:
            if place in self.snapshots:
                self.snapshots.move_to_end(place, last=False)

    def clear(self) -> None:
        """Forget all snapshots."""
        self._free += [snapshot.slot for snapshot in self.snapshots.values()]
        self.snapshots.clear()
