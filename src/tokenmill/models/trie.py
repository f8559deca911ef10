"""A vocabulary as a double-array trie over bytes, with Aho-Corasick links."""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import load8, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Int32s, Int64s

NONE = -1
ROOT = 0

# A node is four cells in a row, and is named by the index of the first.
_BASE = 0  # The child for a byte can only be at `base + byte * _CELLS`.
_PARENT = 1  # NONE where no node is.
_FAILURE_LINK = 2  # The node of the longest proper suffix that has one.
_PIECE = 3  # The longest piece that the node's text ends with.
_CELLS = 4

_ROW = 256 * _CELLS  # The span of one node's children.
_SEARCH_SPAN = 2 * _ROW  # How far behind the last node a family of several children looks for free slots.


class Trie(NamedTuple):
    """Pieces are numbered as they were given. Of equal pieces only the last is found, and an empty one never is."""

    nodes: Int32s
    lengths: Int64s  # Of each piece, in bytes.
    shorter: Int32s  # For each piece, the longest other piece that it ends with.


class _Scratch(NamedTuple):
    """The pieces that pass through a node form a linked list, which is distributed among the node's children."""

    queue: Int32s  # Nodes, breadth first.
    lists: Int32s  # The first piece of each node in `queue`.
    following: Int32s  # The next piece in each piece's list.
    buckets: Int32s  # The first piece for each byte.
    labels: Int32s  # The bytes whose buckets are in use.


def build_trie(pieces: Strings) -> Trie:
    count = len(pieces)
    capacity = pieces.size * _CELLS // 2 + 4 * _ROW
    while True:
        trie = Trie(np.full(capacity, NONE, np.int32), pieces.lengths, np.full(count, NONE, np.int32))
        queue, lists = np.empty((2, pieces.size + 1), np.int32)
        buckets, labels = np.full((2, 256), NONE, np.int32)
        work = _Scratch(queue, lists, np.empty(count, np.int32), buckets, labels)
        if used := _build(trie, pieces.text, pieces.offsets, work):
            return trie._replace(nodes=trie.nodes[:used].copy())
        capacity *= 2


@inline
def find_child(nodes: Int32s, node: int, byte: int) -> int:
    """The node that `byte` leads to, or NONE."""
    slot: int = nodes[unsigned(node + _BASE)] + byte * _CELLS
    return slot if nodes[unsigned(slot + _PARENT)] == node else NONE


@inline
def advance(nodes: Int32s, node: int, byte: int) -> int:
    """The node of the longest suffix of the text read so far, `byte` included, that some piece starts with."""
    while True:
        found = find_child(nodes, node, byte)
        if found != NONE:
            return found
        if node == ROOT:
            return ROOT
        node = nodes[unsigned(node + _FAILURE_LINK)]


@inline
def get_last_piece(nodes: Int32s, node: int) -> int:
    """The longest piece that the text of `node` ends with, or NONE."""
    piece: int = nodes[unsigned(node + _PIECE)]
    return piece


@inline
def find_longest_prefix(trie: Trie, node: int, depth: int, text: Bytes, begin: int, end: int) -> tuple[int, int]:
    """The longest piece made of the `depth` bytes of `node` and a start of `text[begin:end]`, and where it stops."""
    best, stop = NONE, begin
    for position in range(begin, end):
        node = find_child(trie.nodes, node, load8(text, position))
        if node == NONE:
            break
        depth += 1
        piece = get_last_piece(trie.nodes, node)
        if piece != NONE and trie.lengths[unsigned(piece)] == depth:
            best, stop = piece, position + 1
    return best, stop


@kernel
def find_node(nodes: Int32s, text: Bytes, length: int) -> int:
    """The node of `text[:length]`, or NONE."""
    node = ROOT
    for position in range(length):
        if node != NONE:
            node = find_child(nodes, node, load8(text, position))
    return node


@kernel
def _build(trie: Trie, text: Bytes, offsets: Int64s, work: _Scratch) -> int:
    """Fills `trie` from the pieces, breadth first. Returns how many cells are in use, or 0 if there are too few."""
    nodes = trie.nodes
    work.queue[0], work.lists[0] = ROOT, len(trie.lengths) - 1
    for piece in range(len(trie.lengths)):
        work.following[piece] = piece - 1
    first_free = top = _ROW  # Children lie past the first row, so that no base is negative.
    visited, queued, depth, depth_end = 0, 1, 0, 1
    while visited < queued:
        if top + 2 * _ROW + _CELLS > len(nodes):
            return 0
        if visited == depth_end:
            depth, depth_end = depth + 1, queued
        node = work.queue[visited]
        own, children = _bucket_by_byte(text, offsets, work, work.lists[visited], depth)
        visited += 1
        if node != ROOT:
            inherited = get_last_piece(nodes, nodes[node + _FAILURE_LINK])
            nodes[node + _PIECE] = inherited if own == NONE else own
            if own != NONE:
                trie.shorter[own] = inherited
        while nodes[first_free + _PARENT] != NONE:
            first_free += _CELLS
        start = first_free if children == 1 else max(first_free, top - _SEARCH_SPAN)
        base = nodes[node + _BASE] = _find_base(nodes, work.labels, children, start)
        for byte in work.labels[:children]:
            slot = base + byte * _CELLS
            nodes[slot + _PARENT] = node
            nodes[slot + _FAILURE_LINK] = ROOT if node == ROOT else advance(nodes, nodes[node + _FAILURE_LINK], byte)
            work.queue[queued], work.lists[queued] = slot, work.buckets[byte]
            work.buckets[byte] = NONE
            queued += 1
            top = max(top, slot + _CELLS)
    return top + _ROW


@inline
def _bucket_by_byte(text: Bytes, offsets: Int64s, work: _Scratch, piece: int, depth: int) -> tuple[int, int]:
    """Sorts a list into buckets by the byte at `depth`. Returns the last piece that ends here, and the bucket count."""
    own, used = NONE, 0
    while piece != NONE:
        following = work.following[piece]
        if offsets[piece] + depth == offsets[piece + 1]:
            own = max(own, piece)
        else:
            byte = load8(text, offsets[piece] + depth)
            if work.buckets[byte] == NONE:
                work.labels[used] = byte
                used += 1
            work.following[piece] = work.buckets[byte]
            work.buckets[byte] = piece
        piece = following
    return own, used


@inline
def _find_base(nodes: Int32s, labels: Int32s, count: int, start: int) -> int:
    """The first base that puts every label in a free slot from `start` on."""
    if count == 0:
        return 0
    lowest = 255
    for byte in labels[:count]:
        lowest = min(lowest, byte)
    base, placed = start - lowest * _CELLS, 0
    while placed < count:
        if nodes[base + labels[placed] * _CELLS + _PARENT] == NONE:
            placed += 1
        else:
            base, placed = base + _CELLS, 0
    return base
