"""Tells the user when a pipeline made for English harms the script of the corpus."""

import re

import numpy as np

from tokenmill.counts.runs import WordCounts
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import BYTE_CHARACTERS

_HINDI_WORD = "किताबें"  # Three letters, and four vowel signs and other combining marks.
_SCRIPTS = re.compile("[\u0900-\u109f\u1780-\u17ff]")  # From Devanagari to Myanmar, and Khmer.
_COMMON_WORDS = 5000
_LEAST_SHARE = 0.01
_UNSPELL = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}


def harm_to_vowel_signs(spec: Spec, words: WordCounts) -> str | None:
    """One line, if the pipeline deletes or cuts at vowel signs, and the corpus is in a script that needs them."""
    steps = spec.text_steps().in_library()
    normal = steps.normalizer.normalize_str(_HINDI_WORD) if steps.normalizer else _HINDI_WORD
    if not set(_HINDI_WORD) <= set(normal):
        harm = "deletes some vowel signs; a base that does not strip accents keeps them"
    elif steps.pre_tokenizer and len(steps.pre_tokenizer.pre_tokenize_str(normal)) > 1:
        harm = "cuts them at each vowel sign, which takes far more tokens; --like o200k keeps them whole"
    else:
        return None
    common = words.take(np.argpartition(-words.counts, min(_COMMON_WORDS, len(words.counts) - 1))[:_COMMON_WORDS])
    texts = common.words.to_list()
    if spec.is_byte_level:
        texts = [text.translate(_UNSPELL).encode("latin-1", "ignore").decode(errors="ignore") for text in texts]
    share = common.counts[[bool(_SCRIPTS.search(text)) for text in texts]].sum() / common.counts.sum()
    if share < _LEAST_SHARE:
        return None
    return f"{share:.0%} of the common words are in Devanagari, Thai or a related script, and this pipeline {harm}"
