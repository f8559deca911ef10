"""How a new vocabulary serves each of the sources that it was made from."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from tokenmill import progress
from tokenmill.counts.counts import tallies_of
from tokenmill.counts.mixture import Mixture
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import Selection
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.models.algorithms import WordEncoder, word_encoder
from tokenmill.spec.models import Model
from tokenmill.tokenizer.superwords import LongWordEncoder
from tokenmill.types import Json

_LONG_WORD_BYTES = 4 * MIB  # Of each source. Long words hardly repeat, so all of them would be most of its text.


def report_sources(mixture: Mixture, model: Model, resources: Resources, *, long_words: bool = False) -> list[Json]:
    """Says and returns each source's size, share and bytes per token. These come from its counts, not from its text."""
    encoder = LongWordEncoder(model) if long_words else word_encoder(model, frozenset())
    sources = mixture.describe()
    with progress.phase("measuring each source", unit="words") as phase, progress.quietly(True):
        for source, counts in zip(sources, mixture.parts.values(), strict=True):
            read = partial(tallies_of, counts, resources.threads, phase)
            tallies: Iterable[WordCounts] = read()
            if long_words:
                tallies = [Selection(read, None, 4 * _LONG_WORD_BYTES, _LONG_WORD_BYTES).take()]
            tokens = sum(ordered_map(partial(_tokens_in, encoder), tallies, resources.threads))
            source["bytes_per_token"] = source["bytes"] / tokens if tokens else None
    for source in sources:
        rate = f", {source['bytes_per_token']:.2f} bytes per token" if source["bytes_per_token"] else ""
        progress.note(
            f"{source['name']}: {progress.format_size(source['bytes'])}, {source['share']:.1%} of the mix{rate}"
        )
    return sources


def _tokens_in(encoder: WordEncoder, tally: WordCounts) -> int:
    return int(np.diff(encoder.encode(tally.words)[1]) @ tally.counts)
