"""Adds tokens to a WordPiece model, by merging those that it gives each word."""

from dataclasses import replace

from tokenmill.models.algorithms import Speller
from tokenmill.models.bpe.extend import merge_more, new_characters
from tokenmill.models.recipe import Recipe
from tokenmill.models.wordpiece.encode import WordPieceEncoder
from tokenmill.spec.models import Bpe, WordPiece
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s


def extend(model: WordPiece, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordPiece:
    model = model.with_tokens(new_characters(model, words, counts, recipe))
    merging, encoder = Bpe(vocab=model.vocab).with_affixes(*model.affixes), WordPieceEncoder(model, frozenset())
    return replace(model, vocab=merge_more(merging, encoder, words, counts, recipe, threads).vocab)


def speller(old: WordPiece, new: WordPiece) -> Speller:
    """Longest pieces first, as WordPiece does, but an unknown character does not make the whole token unknown."""
    known, prefix = old.vocab, old.continuing_subword_prefix

    def spell(token: str) -> list[int]:
        lead = prefix if token.startswith(prefix) and token != prefix else ""
        rest = token.removeprefix(lead)
        pieces: list[int] = []
        while rest:
            length = next((n for n in range(len(rest), 0, -1) if lead + rest[:n] in known), 0)
            pieces += [known[lead + rest[:length]]] if length else old.unknown_ids
            lead, rest = prefix, rest[max(length, 1) :]
        return pieces

    return spell
