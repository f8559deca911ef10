"""The second stage of superword BPE, which learns tokens that span words.

The text is split again, by a loose pattern that cuts only round numbers, runs of punctuation and runs of spaces. The
first stage's merges are replayed on these long words, and merging goes on from there.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from tokenmill.corpus.corpus import fingerprint_of
from tokenmill.counts.counts import Counts, Sources, WordSettings
from tokenmill.counts.weights import is_number
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import UsageError
from tokenmill.execution.resources import MIB, Resources
from tokenmill.jit.kernels import uses
from tokenmill.models.algorithms import Recipe, WordEncoder
from tokenmill.models.bpe.train import fit, merge_more
from tokenmill.pretokenize.regex.steps import SplitAtMatches
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import SUPERWORDS, ByteLevel, Regex, Split, chain, flatten
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.training.selection import Stage, estimate_training
from tokenmill.types import Ids, Int64s, Json

WORDS_PER_TOKEN = 4
SAMPLE_BYTES = 64 * MIB  # Of distinct long words. More are sampled, so that no corpus needs more memory than this does.
MAX_DOCUMENT_BYTES = 1 << 16  # Plain sentences never split, and a sample takes a word whole or not at all.

_LOOSE = Split(Regex(SUPERWORDS))
_AS_BYTES = ByteLevel(use_regex=False)
_BATCH_BYTES = MIB
_CACHE_BYTES = 16 * MIB


def plan_first_stage(share: object, base: Definition, recipe: Recipe, sources: Sources) -> Recipe:
    """The recipe that leaves `share` of the ids for superwords. Fails unless they can be learned."""
    if not is_number(share) or not 0 < float(share) < 1:  # type: ignore[arg-type]
        raise UsageError(f"superwords must be a share of the ids between 0 and 1, such as 0.2, not {share!r}")
    model, steps = base.spec.model, flatten(base.spec.pre_tokenizer)
    if not isinstance(model, Bpe) or any(model.affixes) or not any(isinstance(step, ByteLevel) for step in steps):
        raise UsageError("--superwords needs a byte-level BPE without affixes; use a base such as --like o200k")
    size = recipe.vocab_size - round(recipe.vocab_size * float(share))  # type: ignore[arg-type]
    if size == recipe.vocab_size:
        raise UsageError(
            f"a share of {share} of {size:,} ids leaves none for superwords; give a larger one, such as 0.2"
        )
    if size < (needed := len({*recipe.reserved, *recipe.initial_alphabet})):
        raise UsageError(
            f"superwords would leave {size:,} ids for the {needed:,} byte and added tokens; give them a smaller share, "
            "or raise --vocab-size"
        )
    for name, source in sources.items():
        if isinstance(source, Counts):
            raise UsageError(
                f"{name} holds counts of single words, and --superwords needs text; give the corpus itself"
            )
        if fingerprint_of(source) is None:
            raise UsageError(f"--superwords reads the text twice, and {name} may not give it again; save it to a file")
    return replace(recipe, vocab_size=size)


def build_long_word_settings(base: Definition) -> WordSettings:
    """The second stage's words are counted as plain text, which is shorter than its byte-level form."""
    settings = WordSettings.of(replace(base.spec, pre_tokenizer=_LOOSE), "pipeline")
    return replace(settings, max_document_bytes=MAX_DOCUMENT_BYTES)


def use_loose_pattern(base: Definition) -> Definition:
    return replace(base, spec=replace(base.spec, pre_tokenizer=chain("pretokenizers", _LOOSE, _AS_BYTES)))


class LongWordEncoder(WordEncoder):
    """Encodes each long word as a document. The encoder cuts it wherever no merge joins, and caches the parts."""

    def __init__(self, model: Model) -> None:
        self._encoder, self.fallback_ids = Encoder(Spec(model, pre_tokenizer=_AS_BYTES), cache_bytes=_CACHE_BYTES), []

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        edges = sorted({0, *np.flatnonzero(np.diff(words.offsets // _BATCH_BYTES)).tolist(), len(words)})
        parts = [self._encoder.encode(Batch(words.slice(start, stop))) for start, stop in pairwise(edges)]
        ids = np.concatenate([np.empty(0, np.uint32), *(part.ids for part in parts)])
        return ids, offsets_of(np.concatenate([np.empty(0, np.int64), *(part.lengths for part in parts)]))


@uses(fit)
def train_first_stage(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """If the pairs run out, the ids that are left go to the second stage."""
    return fit(model, words, counts, recipe)


def build_second_stage(
    first: Stage, model: Model, long_words: Counts, recipe: Recipe, max_words: int | None, resources: Resources
) -> Stage:
    estimate = estimate_training(model, replace(recipe, parity=None))
    return Stage([long_words], estimate, resources, max_words, SAMPLE_BYTES, first.figures.words)


@uses(SplitAtMatches)
def learn(model: Model, stage: Stage, recipe: Recipe, threads: int) -> tuple[Bpe, Json]:
    """`model` with the second stage's merges, and the figures for the summary."""
    first = replace(Bpe(**vars(model)), ignore_merges=False)  # Long words are not in the vocabulary.
    recipe = replace(recipe, words_per_token=WORDS_PER_TOKEN, parity=None)
    grown = merge_more(first, LongWordEncoder(first), *stage.take(), recipe, threads)
    figures = {"distinct_words": stage.figures.distinct_words, "trained_words": stage.figures.words}
    return grown, {"tokens": len(grown.vocab) - len(first.vocab), **figures}
