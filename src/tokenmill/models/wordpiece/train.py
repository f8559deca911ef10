"""WordPiece training, as in `tokenizers`: BPE with a subword prefix, of which only the vocabulary is kept."""

from tokenmill.models.bpe import train as bpe
from tokenmill.models.recipe import Recipe
from tokenmill.models.wordpiece.encode import WordEncoder
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s, Json

MAX_WORDS = bpe.MAX_WORDS
memory_needed = bpe.memory_needed


def train(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    return _keep_vocabulary(model, bpe.train(model, words, counts, recipe, threads))


def extend(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    model = bpe.with_new_characters(model, words, counts, recipe)
    encode, unknown = WordEncoder(model, frozenset()).encode, model["vocab"].get(model["unk_token"], -1)
    merged = bpe.continue_from({**model, "merges": []}, encode, [unknown], words, counts, recipe, threads)
    return _keep_vocabulary(model, merged)


def _keep_vocabulary(model: Json, merged: Json) -> Json:
    """A trainer may ask for an end-of-word suffix, which a WordPiece model has no field for."""
    return {key: value for key, value in model.items() if key != "end_of_word_suffix"} | {"vocab": merged["vocab"]}
