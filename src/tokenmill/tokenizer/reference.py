"""A tokenizer in the `tokenizers` library: for offsets, and for ids until the kernels are compiled."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.spec.library import is_failure, may_match_nothing, split_words
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Model, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Regex, Replace, Step, flatten
from tokenmill.types import Int32s

_NEVER_IN_TEXT = "\U0010ffff\ufffe" * 4  # Two code points that Unicode reserves for a program's own use.


class Reference:
    """Thread-safe. The special tokens of `spec` stay text, and the others are parsed; `library` parses them all."""

    def __init__(self, spec: Spec, library: Any) -> None:
        self._library, self._may_drop = library, spec.may_drop
        # The library may write twice what a Replace puts in before a text's first character.
        may_repeat = any(map(_may_replace_nothing, flatten(spec.normalizer)))
        self.is_exact = not (may_repeat or spec.sentencepiece or spec.vanishing_tokens())
        self._hidden = frozenset(spec.specials.values())
        self._find_hidden = re.compile("|".join(map(re.escape, spec.specials))).search

    def encode(self, text: str) -> Int32s | None:
        """None where only the kernels are sure to give the right ids, or the right message."""
        if not self.is_exact:
            return None
        try:
            encoding = self._library.encode(text, add_special_tokens=False)
            # The library says nothing when it leaves a character out. The kernels do.
            if self._may_drop and "".join(encoding.tokens) != "".join(split_words(self._library, text)):
                return None
            return np.array(encoding.ids, np.int32) if self.agrees_with(encoding) else None
        except BaseException as error:  # The library has no narrow kind for a lone surrogate or a missing token.
            if not is_failure(error):
                raise
            return None

    def agrees_with(self, encoding: Any) -> bool:
        """Whether an encoding by the library owes nothing to a token that should have stayed text.

        Such a token shows as an id. Or BPE merged it into a longer one, and then it shows in that one's text.
        """
        if not self._hidden:
            return True
        return self._hidden.isdisjoint(encoding.ids) and not self._find_hidden("".join(encoding.tokens))


def _may_replace_nothing(step: Step) -> bool:
    """Whether a step is a Replace whose pattern may match the empty string."""
    if not isinstance(step, Replace):
        return False
    if not isinstance(step.pattern, Regex):
        return not step.pattern
    if not may_match_nothing(step.pattern):
        return False
    from tokenmill.pretokenize.regex import syntax

    try:
        return syntax.find_min_length(syntax.parse(step.pattern.text)) == 0
    except syntax.UnsupportedPatternError:
        return True


def build_span_tokenizer(spec: Spec) -> Any:
    """A library tokenizer that leaves special tokens as text as tokenmill does. Its spans are right, its ids are not.

    The library's own switch stops it from cutting a special token out. But its model may then find the same token in
    its vocabulary, as T5's finds `</s>`. So the model's copy gets another name.
    """
    tokenizer = replace(spec, model=_hide_tokens(spec.model, set(spec.specials))).in_library()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _hide_tokens(model: Model, hidden: set[str]) -> Model:
    if model.byte_fallback:
        hidden = hidden - set(BYTE_TOKENS)
    elif isinstance(model, Bpe) and not model.unk_token:  # Nothing else could stand for such a character.
        hidden = {token for token in hidden if len(token) > 1}

    def renamed(token: Any) -> Any:
        return _NEVER_IN_TEXT + token if token in hidden else token

    if isinstance(model, Unigram):
        return replace(model, vocab=[(renamed(piece), score) for piece, score in model.vocab])
    changes = {"vocab": {renamed(token): index for token, index in model.vocab.items()}}
    changes["unk_token"] = renamed(model.unk_token)
    if isinstance(model, Bpe):
        join = model.affixes.join
        model = replace(model, merges=[pair for pair in model.merges if hidden.isdisjoint([*pair, join(*pair)])])
    return type(model)(**vars(model) | changes)
