"""WordPiece training, as in `tokenizers`: BPE with a subword prefix, of which only the vocabulary is kept."""

from dataclasses import replace

from tokenmill.models.bpe import train as bpe
from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import Bpe, WordPiece
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

MAX_WORDS = bpe.MAX_WORDS
BYTES_PER_TOKEN = bpe.BYTES_PER_TOKEN
memory_needed = bpe.memory_needed


def train(model: WordPiece, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordPiece:
    merging = Bpe().with_affixes(model.continuing_subword_prefix, recipe.end_of_word_suffix)
    return replace(model, vocab=bpe.train(merging, words, counts, recipe, threads).vocab)
