"""Adds pieces to a Unigram model."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tokenmill import progress
from tokenmill.models.algorithms import Speller
from tokenmill.models.alphabet import by_frequency, count_characters
from tokenmill.models.recipe import Recipe
from tokenmill.models.unigram.encode import UNKNOWN_PENALTY
from tokenmill.models.unigram.fit import fit
from tokenmill.models.unigram.stretches import cut_words
from tokenmill.models.unigram.train import find_candidates
from tokenmill.spec.models import Unigram
from tokenmill.spec.spec import Spec
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

RARE_SHARE = 1e-4  # The rarest new characters get no id while they make up less of the text than this.


def extend(model: Unigram, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Unigram:
    """`model` with more pieces. They are fitted beside the old ones, whose scores stay, just as they will be used."""
    old, room = dict(model.vocab), recipe.vocab_size - len(model.vocab)
    totals = count_characters(words, counts)
    added = _new_characters(totals, old, room, byte_fallback=model.byte_fallback)
    stretches, seen = cut_words(words, counts), by_frequency(totals)
    known, recipe = {*old, *added}, replace(recipe, reserved=(*old, *recipe.reserved))
    candidates = find_candidates(stretches, [at for at in seen if at in known], room - len(added), recipe, threads)
    # Old pieces that cannot occur in this text are left out, and unknown characters score as they do in the encoder.
    present, unknown_score = set(seen), min(old.values(), default=0.0) - UNKNOWN_PENALTY
    frozen = dict.fromkeys(sorted(present - set(added)), unknown_score)
    frozen |= {piece: score for piece, score in old.items() if piece and present.issuperset(piece)}
    required = {character: float(totals[ord(character)]) for character in added}
    scores = fit(stretches, frozen, required, candidates, room - len(added), recipe, threads)
    return replace(model, vocab=[*model.vocab, *scores.items()])


def _new_characters(totals: Int64s, old: Collection[str], room: int, *, byte_fallback: bool) -> list[str]:
    """They come before longer pieces, but take only half the room if byte tokens can stand in for them."""
    missing = [character for character in by_frequency(totals) if character not in old]
    shares = totals[[ord(character) for character in missing]] / max(totals.sum(), 1)
    common = int(np.count_nonzero(np.cumsum(shares[::-1]) >= RARE_SHARE))
    count = min(common, (room + 1) // 2 if byte_fallback else room)
    if count < len(missing):
        fate = "are left to byte tokens" if byte_fallback else "get no token"
        progress.note(
            f"the {len(missing) - count:,} rarest new characters ({shares[count:].sum():.3%} of the text) {fate}"
        )
    return missing[:count]


def speller(old: Unigram, new: Unigram) -> Speller:
    """The old model's own split. Without an unknown token, the characters that it lacks are left out."""
    tokenize, known = Spec(old).in_library().model.tokenize, old.ids

    def spell(token: str) -> list[int]:
        text = token if old.unk_id is not None else "".join(character for character in token if character in known)
        return [piece.id for piece in tokenize(text)]

    return spell
