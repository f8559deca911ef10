"""A conversation as text, with its targets in brackets."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from tokenmill.types import Array, Json

OPEN, CLOSE = "⟦", "⟧"
EXAMPLE_RUNS, EXAMPLE_ENDS = 5, 45  # An example has so many runs, and so many characters at each end of a long one.

_ESCAPES = {ord(bracket): ascii(bracket)[1:-1] for bracket in (OPEN, CLOSE)}  # So that no text can pass for a target.


def decode_runs(ids: Array, mask: Array, decode: Callable[[Array], str]) -> list[Json]:
    """The `text` of each run of ids that are all a `target`, or all not."""
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(ids)] if len(ids) else []
    runs = []
    for before, (start, stop) in zip([0, *edges], pairwise(edges), strict=False):
        # A decoder drops the space before its first token, so each run is decoded after the one before it.
        text = decode(ids[before:stop])[len(decode(ids[before:start])) :]
        runs.append({"text": text, "target": bool(mask[start])})
    return runs


def bracket_targets(runs: list[Json]) -> str:
    texts = ((run["text"].translate(_ESCAPES), run["target"]) for run in runs)
    return "".join(f"{OPEN}{text}{CLOSE}" if is_target else text for text, is_target in texts)


def format_example(pieces: list[str]) -> str:
    """A short line for a conversation whose `pieces` are by turns not a target and a target."""
    short = [
        f"{text[:EXAMPLE_ENDS]}…{text[-EXAMPLE_ENDS:]}" if len(text) > 3 * EXAMPLE_ENDS else text for text in pieces
    ]
    runs = [{"text": text, "target": at % 2} for at, text in enumerate(short[:EXAMPLE_RUNS])]
    return (
        f"an example, with its targets in {OPEN} {CLOSE}: {bracket_targets(runs)}{'…' * (len(pieces) > EXAMPLE_RUNS)}"
    )
