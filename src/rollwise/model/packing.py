"""Sequence packing: trees of tokens laid out in one row, with shared prefixes stored once."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rollwise.errors import RollwiseError

NO_SEGMENT = -1
ROTARY_AXES = 3  # time, height and width, in multimodal rotary embeddings (M-RoPE)


@dataclass(frozen=True, eq=False)
class InputEmbeddings:
    """Vectors that replace the embeddings of some tokens, such as an image's placeholders."""

    rows: Sequence[int] | np.ndarray  # [rows], the indices of those tokens
    values: Tensor  # [rows, hidden]; gradients flow into it


@dataclass(frozen=True, eq=False)
class Tree:
    """A run of tokens, and the runs that continue it.

    A token attends to its ancestors and, causally, to its own run.

    Attributes:
        tokens: The input ids. There may be none.
        children: The runs that continue this one. They do not see each other.
        targets: Whatever the caller scores these tokens against. With None, they get no logits.
        positions: The position ids, [tokens], or [3, tokens] for multimodal rotary embeddings.
            By default they go on from the parent's highest. They have no effect on masks.
        embeddings: Vectors that replace the embeddings of some of this node's tokens.
        routes: Each token's experts, [tokens, layers, k], for router replay.
        scored: The indices of the tokens that have targets, ascending. By default all have.
    """

    tokens: Sequence[int] | np.ndarray
    children: Sequence["Tree"] = field(default=(), repr=False)  # a repr would recurse too deep
    targets: Any = None
    positions: np.ndarray | None = None
    embeddings: InputEmbeddings | None = None
    routes: np.ndarray | None = None
    scored: np.ndarray | None = None

    def __post_init__(self) -> None:
        count = len(self.tokens)
        shapes = ((count,), (ROTARY_AXES, count))
        if self.positions is not None and self.positions.shape not in shapes:
            raise RollwiseError(f"{count} tokens have positions of shape {self.positions.shape}")
        if self.routes is not None and len(self.routes) != count:
            raise RollwiseError(f"{count} tokens have {len(self.routes)} routes")
        if self.embeddings is not None:
            _check_embeddings(self.embeddings, count)

    def __getstate__(self) -> list[tuple[dict[str, Any], int]]:
        """Return each node's fields and number of children, since a deep tree overflows pickle."""
        names = [each.name for each in fields(self) if each.name != "children"]
        return [
            ({name: getattr(node, name) for name in names}, len(node.children))
            for node in self.nodes()
        ]

    def __setstate__(self, nodes: list[tuple[dict[str, Any], int]]) -> None:
        built: list[Tree] = []
        for values, children in reversed(nodes):
            node = Tree(children=[built.pop() for _ in range(children)], **values)
            built.append(node)
        vars(self).update(vars(built[0]))

    @classmethod
    def predicting(cls, prompt: Sequence[int], responses: Sequence[Sequence[int]]) -> Self:
        """Return the inputs from which `responses` are predicted, one per response token.

        The root is `prompt[:-1]` and needs no logits. Each child opens with the prompt's last
        token, and has its response as targets.
        """
        children = [cls([prompt[-1], *response][:-1], targets=response) for response in responses]
        return cls(prompt[:-1], children)

    @functools.cached_property
    def size(self) -> int:
        """The number of tokens in the whole tree."""
        return sum(len(node.tokens) for node in self.nodes())

    def scored_indices(self) -> np.ndarray:
        """Return the indices of those of this node's tokens that get logits."""
        if self.targets is None:
            return np.zeros(0, np.int64)
        return np.arange(len(self.tokens)) if self.scored is None else self.scored

    def nodes(self) -> Iterator["Tree"]:
        """Yield the nodes depth first, parents before children, as they are packed and scored."""
        stack: list[Tree] = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children))


class Segment(NamedTuple):
    """The rows `start:end` of a pack, which attend to their ancestors and causally to each other.

    A segment is one node, or a chain of nodes without a fork. Its ancestors' rows form
    `range_count` contiguous ranges. The nearest is `range_start:range_end`, and the others are
    those of the segment `range_head`, with which that range begins.
    """

    start: int
    end: int
    readers_end: int  # the rows start:readers_end are all that attend to this segment
    parent: int = NO_SEGMENT
    range_start: int = 0
    range_end: int = 0
    range_head: int = NO_SEGMENT
    range_count: int = 0


@dataclass(frozen=True)
class Pack:
    """The tokens of some trees in one row, depth first and without padding."""

    tokens: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens] or [3, tokens], the model's position ids
    places: np.ndarray  # [tokens], each token's index in its own sequence, which masks go by
    scored_rows: np.ndarray  # the rows that have targets, ascending
    segments: list[Segment]  # in the order of their rows; none is empty
    embeddings: InputEmbeddings | None  # its rows are those of the pack
    routes: np.ndarray | None  # [tokens, layers, k]

    @classmethod
    def of(cls, trees: Sequence[Tree]) -> Self:
        """Pack the trees, in the order of their `nodes()`."""
        nodes, segments = _lay_out(trees)
        places = _ranges([(at.place, len(at.node.tokens)) for at in nodes])
        explicit = any(at.node.positions is not None for at in nodes)
        return cls(
            tokens=_joined([np.asarray(at.node.tokens, np.int64) for at in nodes]),
            positions=_positions(nodes) if explicit else places,
            places=places,
            scored_rows=_joined([at.row + at.node.scored_indices() for at in nodes]),
            segments=segments,
            embeddings=_embeddings(nodes),
            routes=_routes(nodes),
        )

    def path(self, index: int) -> list[int]:
        """Return the indices of the segments from a root down to the segment `index`."""
        path = []
        while index != NO_SEGMENT:
            path.append(index)
            index = self.segments[index].parent
        return path[::-1]

    def sequence_rows(self, index: int) -> np.ndarray:
        """Return the rows of the sequence that ends with the segment `index`."""
        segments = (self.segments[i] for i in self.path(index))
        return _ranges([(segment.start, segment.end - segment.start) for segment in segments])


class _Placed(NamedTuple):
    """A node that has tokens, with the row, place and default position of the first."""

    node: Tree
    row: int
    place: int
    position: int


def _lay_out(trees: Sequence[Tree]) -> tuple[list[_Placed], list[Segment]]:
    """Walk the trees depth first, without recursion, and give every token its row."""
    nodes: list[_Placed] = []
    segments: list[Segment] = []
    row = 0
    # An entry is a node, its parent's segment, whether it extends that, its place and position.
    stack = [(tree, NO_SEGMENT, False, 0, 0) for tree in reversed(trees)]
    while stack:
        node, segment, extends, place, position = stack.pop()
        if count := len(node.tokens):
            nodes.append(_Placed(node, row, place, position))
            end = row + count
            if extends:
                segments[segment] = segments[segment]._replace(end=end, readers_end=end)
            else:
                segments.append(_segment_below(segments, segment, row, end))
                segment = len(segments) - 1
            # A root stays apart, so that a group with one response is computed like any other.
            extends = segments[segment].parent != NO_SEGMENT
            row = end
            place += count
            position = position + count if node.positions is None else int(node.positions.max()) + 1
        extends = extends and len(node.children) == 1
        for child in reversed(node.children):
            stack.append((child, segment, extends, place, position))

    for index in reversed(range(len(segments))):
        parent, readers_end = segments[index].parent, segments[index].readers_end
        if parent != NO_SEGMENT and segments[parent].readers_end < readers_end:
            segments[parent] = segments[parent]._replace(readers_end=readers_end)
    return nodes, segments


def _segment_below(segments: list[Segment], parent: int, start: int, end: int) -> Segment:
    """Return a new child of the segment `parent`, with adjacent ancestors merged into one range."""
    if parent == NO_SEGMENT:
        return Segment(start, end, end)
    above = segments[parent]
    if above.range_count and above.range_end == above.start:
        head, count = above.range_head, above.range_count
    else:
        head, count = parent, above.range_count + 1
    return Segment(start, end, end, parent, segments[head].start, above.end, head, count)


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts) if parts else np.zeros(0, np.int64)


def _ranges(starts_and_lengths: list[tuple[int, int]]) -> np.ndarray:
    return _joined([np.arange(start, start + length) for start, length in starts_and_lengths])


def _positions(nodes: list[_Placed]) -> np.ndarray:
    parts = []
    for node, _, _, first in nodes:
        default = np.arange(first, first + len(node.tokens))
        parts.append(default if node.positions is None else node.positions)
    if any(part.ndim == 2 for part in parts):  # text has the same position on every axis
        parts = [np.broadcast_to(part, (ROTARY_AXES, part.shape[-1])) for part in parts]
    return np.concatenate(parts, axis=-1, dtype=np.int64)


def _embeddings(nodes: list[_Placed]) -> InputEmbeddings | None:
    given = [(at.row, at.node.embeddings) for at in nodes if at.node.embeddings is not None]
    if not given:
        return None
    rows = _joined([first + np.asarray(part.rows, np.int64) for first, part in given])
    return InputEmbeddings(rows, torch.cat([part.values for _, part in given]))


def _routes(nodes: list[_Placed]) -> np.ndarray | None:
    given = [at.node.routes for at in nodes if at.node.routes is not None]
    if not given:
        return None
    if len(given) < len(nodes):
        raise RollwiseError("router replay needs the routes of all tokens, and some have none")
    return np.concatenate(given)


def _check_embeddings(embeddings: InputEmbeddings, tokens: int) -> None:
    rows, shape = np.asarray(embeddings.rows), tuple(embeddings.values.shape)
    if len(shape) != 2 or rows.shape != shape[:1]:
        raise RollwiseError(f"input embeddings for {rows.size} rows have values of shape {shape}")
    if rows.size and rows.dtype.kind not in "iu":
        raise RollwiseError(f"the rows of input embeddings must be integers, not {rows.dtype}")
    if len(np.unique(rows)) < len(rows) or ((rows < 0) | (rows >= tokens)).any():
        raise RollwiseError(
            f"the rows of input embeddings must be distinct, from 0 to {tokens - 1}"
        )
