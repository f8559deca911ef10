"""BPE training. Ids and merges are those of `tokenizers`, except that affixed characters are numbered in order."""

from dataclasses import replace

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import prefetch, unsigned
from tokenmill.models.alphabet import ROLES, choose_alphabet, count_characters, role_of, spell
from tokenmill.models.bpe.merge import GAP, Cells, Merger, Spelled, check_size
from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import Affixes, Bpe, numbered
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import read_character
from tokenmill.types import Bytes, Int32s, Int64s

MAX_WORDS = {"auto": 4_000_000}

_BYTES_PER_WORD = 56
_BYTES_PER_BYTE = 17  # Its text, its cell, up to two places in the arena, and its share of the queue.
_LONG_WORD = 64
_MORE_PER_LONG_BYTE = 3  # Long words, as in DNA or unsplit documents, use the arena and the queue more fully.
_MORE_PER_PARITY_BYTE = 8  # A copy of the cells, and the languages' queues.
BYTES_PER_TOKEN = 800  # The finished vocabulary is checked in tokenmill's encoder and in the library's at once.
_BYTES_PER_TOKEN_BYTE = 5  # In a large vocabulary, tokens are nearly as long as words.
_SKIPPED = -2
_LOOK_AHEAD = 8


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    text = size * _BYTES_PER_BYTE + max(size - words * _LONG_WORD, 0) * _MORE_PER_LONG_BYTE
    text += size * _MORE_PER_PARITY_BYTE * bool(recipe.parity)
    token = BYTES_PER_TOKEN + min(size // max(words, 1), _LONG_WORD) * _BYTES_PER_TOKEN_BYTE
    return words * _BYTES_PER_WORD + text + min(recipe.vocab_size, size) * token


def train(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    return report_shortfall(fit(model, words, counts, recipe), recipe)


def fit(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe) -> Bpe:
    """`train`, for a caller whose recipe is not the size that the user asked for."""
    affixes, byte_fallback = model.affixes, model.byte_fallback
    with progress.phase("preparing words"):
        alphabet = choose_alphabet(count_characters(words, counts), recipe, byte_fallback=byte_fallback)
        symbols = symbols_of(alphabet, affixes, words)
        vocab = numbered(dict.fromkeys([*recipe.reserved, *alphabet, *symbols.values()]))
        if len(vocab) > recipe.vocab_size:
            raise TokenmillError(
                f"a vocabulary of {recipe.vocab_size:,} cannot hold the reserved tokens and the characters with their "
                f"affixes; raise --vocab-size to at least {len(vocab):,}"
            )
        # Upstream deletes a character that has no token, and joins its neighbours. Byte tokens will keep them apart.
        table = np.full(max(symbols, default=0) + 2, GAP if byte_fallback else _SKIPPED, np.int32)
        table[list(symbols)] = [vocab[token] for token in symbols.values()]
        check_size(words.size + len(words) + 1, recipe)
        order = np.argsort(counts, kind="stable")
        if recipe.parity:
            languages = np.repeat(np.arange(len(recipe.parity.words)), recipe.parity.words)
            order = order[np.argsort(languages[order], kind="stable")]
        cells, ends = np.empty(words.size + len(words) + 1, np.int32), np.empty(len(words), np.int64)
        size = _lay_out(words.text, words.offsets, order, table, cells, ends)
    spelled = [Spelled(token, token[len(affixes.prefix) :], 1) for token in vocab]
    return learn_merges(
        replace(model, vocab=vocab, merges=[]), Cells(cells[:size], ends, counts[order]), spelled, recipe
    )


def learn_merges(model: Bpe, words: Cells, symbols: list[Spelled], recipe: Recipe) -> Bpe:
    """`model` with more merges of `words`, until it has the recipe's size."""
    vocab, affixes = dict(model.vocab), model.affixes
    texts, next_id = [symbol.text for symbol in symbols], len(symbols)
    merges: dict[tuple[str, str], None] = {}
    # It has no total, and so predicts no time: the first merges take far longer than the last.
    with progress.phase(f"merging {recipe.vocab_size - len(vocab):,} pairs", unit="merges") as phase:
        merger = _merger(words, symbols, recipe)
        # With affixes two merges can spell one token, as `#` + `###` and the bare `##` do. Then more are needed.
        while wanted := min(recipe.vocab_size - len(vocab), len(words.symbols)):
            known = len(texts)
            for left, right in merger.merges(wanted, phase):
                merges[texts[left], texts[right]] = None
                texts.append(affixes.join(texts[left], texts[right]))
                if texts[-1] not in vocab:
                    vocab[texts[-1]] = next_id
                    next_id += 1
            if len(texts) - known < wanted:
                break
    return replace(model, vocab=vocab, merges=[*model.merges, *map(list, merges)])


def _merger(words: Cells, symbols: list[Spelled], recipe: Recipe) -> Merger:
    if not recipe.parity:
        return Merger(words, symbols, recipe)
    from tokenmill.models.bpe.parity import ParityMerger  # Here, so that other trainings do not compile its kernels.

    return ParityMerger(words, symbols, recipe, recipe.parity)


def report_shortfall(model: Bpe, recipe: Recipe) -> Bpe:
    """Says why `model` is smaller than the recipe asks, if it is. Returns it."""
    if len(vocab := model.vocab) < recipe.vocab_size:
        often = f" at least {recipe.min_frequency:,} times" if recipe.min_frequency > 1 else ""
        progress.note(
            f"the vocabulary has {len(vocab):,} tokens, not {recipe.vocab_size:,}: no other pair that may be merged "
            f"occurs{often}; train on more text, or ask for fewer"
        )
    return model


def symbols_of(alphabet: list[str], affixes: Affixes, words: Strings) -> dict[int, str]:
    """By `code point * ROLES + role`, in order: the spelling of each character in each role that it plays."""
    places = [ord(character) * ROLES + role for character in alphabet for role in range(ROLES)]
    if any(affixes):
        played = count_characters(words, np.ones(len(words), np.int64), by_role=True)
        places = [place for place in places if played[place]]
    return {place: spell(affixes, chr(place // ROLES), place % ROLES) for place in places}


@kernel
def _lay_out(text: Bytes, offsets: Int64s, order: Int64s, table: Int32s, cells: Int32s, ends: Int64s) -> int:
    """Writes the symbols of the words, in `order`, to `cells`, and where each ends to `ends`. Returns the cells used.

    `table` goes by `code point * ROLES + role`, and its last item serves every place beyond it.
    """
    cells[0], size = GAP, 1
    for index in range(len(order)):
        prefetch(offsets, 8 * order[min(index + 2 * _LOOK_AHEAD, len(order) - 1)])
        prefetch(text, offsets[order[min(index + _LOOK_AHEAD, len(order) - 1)]])
        position = begin = offsets[order[index]]
        end = offsets[order[index] + 1]
        while position < end:
            code, width = read_character(text, position)
            symbol = table[unsigned(min(code * ROLES + role_of(position, width, begin, end), len(table) - 1))]
            cells[unsigned(size)] = symbol
            size += symbol != _SKIPPED
            position += width
        cells[size], ends[index] = GAP, size
        size += 1
    return size
