"""Scores as they pass through JSON. Their last bit matters, because it breaks ties such as `-- -` against `- --`."""

import numpy as np
import orjson

from tokenmill.spec import library
from tokenmill.types import Floats

SCORE_STEP = 1 / 1024


def read_scores(scores: list[float]) -> Floats:
    """The values that the library reads: its parser is one bit off for a quarter of T5's scores."""
    distinct, places = np.unique(np.array(scores, np.float64), return_inverse=True)
    model = {"type": "Unigram", "vocab": [("", score) for score in distinct.tolist()]}
    vocab = orjson.loads(library.load({"model": model}).to_str())["model"]["vocab"]
    return np.array([score for _, score in vocab], np.float64)[places]


def round_scores(scores: Floats) -> Floats:
    """Multiples of `SCORE_STEP`. Every parser reads them exactly, and they add up exactly even in 32-bit floats."""
    return np.round(scores / SCORE_STEP) * SCORE_STEP
