"""BPE training. Ids and merges are those of `tokenizers`, except that affixed characters are numbered in order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.decorators import kernel
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.bpe.encode import WordEncoder
from tokenmill.models.bpe.merge import GAP, Merger, Spelled, check_size
from tokenmill.models.bpe.symbols import ROLES, Affixes, role_of
from tokenmill.models.recipe import BYTE_TOKENS, Recipe
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import CODE_POINTS, read_character
from tokenmill.types import Bytes, Ids, Int32s, Int64s, Json

MAX_WORDS = 4_000_000

_BYTES_PER_WORD = 56
_BYTES_PER_BYTE = 17  # Its text, its cell, up to two places in the arena, and its share of the queue.
_LONG_WORD = 64
_MORE_PER_LONG_BYTE = 3  # Long words, as in DNA or unsplit documents, use the arena and the queue more fully.
_BYTES_PER_TOKEN = 600
_WORDS_PER_TASK = 1 << 16
_SKIPPED = -2


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    text = size * _BYTES_PER_BYTE + max(size - words * _LONG_WORD, 0) * _MORE_PER_LONG_BYTE
    return words * _BYTES_PER_WORD + text + min(recipe.vocab_size, size) * _BYTES_PER_TOKEN


def train(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    affixes, byte_fallback = Affixes.of(model), bool(model.get("byte_fallback"))
    with progress.phase("preparing words"):
        alphabet = choose_alphabet(count_characters(words, counts), recipe, byte_fallback=byte_fallback)
        tokens = list(dict.fromkeys([*recipe.reserved, *alphabet]))
        symbols = _symbols(alphabet, affixes, words)
        tokens = list(dict.fromkeys([*tokens, *symbols.values()]))
        if len(tokens) > recipe.vocab_size:
            raise TokenmillError(
                f"a vocabulary of {recipe.vocab_size:,} cannot hold the reserved tokens and the characters with their "
                f"affixes; raise --vocab-size to at least {len(tokens):,}"
            )
        vocab = {token: index for index, token in enumerate(tokens)}
        # Upstream deletes a character that has no token, and joins its neighbours. Byte tokens will keep them apart.
        table = np.full(max(symbols, default=0) + 2, GAP if byte_fallback else _SKIPPED, np.int32)
        table[list(symbols)] = [vocab[token] for token in symbols.values()]
        check_size(words.size + len(words) + 1)
        order = np.argsort(counts, kind="stable")
        cells, ends = np.empty(words.size + len(words) + 1, np.int32), np.empty(len(words), np.int64)
        size = _lay_out(words.text, words.offsets, order, table, cells, ends)
    spelled = [Spelled(token, token[len(affixes.prefix) :], 1) for token in tokens]
    return _learn({**model, "vocab": vocab, "merges": []}, cells[:size], ends, counts[order], spelled, recipe)


def extend(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    """Goes on merging from where the old merges leave each word, so that encoding reaches every new token."""
    model = with_new_characters(model, words, counts, recipe)
    encoder = WordEncoder(model, frozenset())
    stand_ins = [*encoder.byte_ids.tolist(), encoder.unknown]
    return continue_from(model, encoder.encode, stand_ins, words, counts, recipe, threads)


def with_new_characters(model: Json, words: Strings, counts: Int64s, recipe: Recipe) -> Json:
    """Gives up to half of the new ids to the commonest characters that have no token."""
    vocab, totals = model["vocab"], count_characters(words, counts)
    symbols = _symbols(list(map(chr, np.flatnonzero(totals).tolist())), Affixes.of(model), words)
    ranked = sorted(symbols, key=lambda place: (-totals[place // ROLES], place))
    missing = [token for token in dict.fromkeys(symbols[place] for place in ranked) if token not in vocab]
    numbered = enumerate(missing[: (recipe.vocab_size - len(vocab) + 1) // 2], max(vocab.values(), default=-1) + 1)
    return {**model, "vocab": vocab | {token: index for index, token in numbered}}


def continue_from(
    model: Json,
    encode: Callable[[Strings], tuple[Ids, Int64s]],
    stand_ins: list[int],
    words: Strings,
    counts: Int64s,
    recipe: Recipe,
    threads: int,
) -> Json:
    """Learns merges between the tokens that `encode` gives. The `stand_ins` for missing characters never merge."""
    with progress.phase("encoding words with the old vocabulary"):
        order = np.argsort(counts, kind="stable")
        tasks = np.array_split(order, len(order) // _WORDS_PER_TASK + 1)
        parts = list(ordered_map(lambda task: encode(words.take(task)), tasks, threads))
        ids = np.concatenate([ids for ids, _ in parts]).view(np.int32)
        ends = np.cumsum(np.concatenate([np.diff(offsets) for _, offsets in parts]))
        check_size(len(ids) + len(ends) + 1)
        ids[np.isin(ids, stand_ins)] = GAP
        cells = np.insert(ids, np.append(0, ends), GAP)
        del parts, ids
    affixes = Affixes.of(model)
    spelled = [Spelled("", "", 0)] * (max(model["vocab"].values()) + 1)
    for token, index in model["vocab"].items():
        bare = token.removeprefix(affixes.prefix).removesuffix(affixes.suffix)
        spelled[index] = Spelled(token, token[len(affixes.prefix) :], len(bare))
    # Remaking an old token would add none, and could set off old merges that the cells do not show.
    recipe = replace(recipe, reserved=tuple(model["vocab"]))
    return _learn(model, cells, ends + np.arange(1, len(ends) + 1), counts[order], spelled, recipe)


def _learn(model: Json, cells: Int32s, ends: Int64s, counts: Int64s, symbols: list[Spelled], recipe: Recipe) -> Json:
    vocab, affixes = dict(model["vocab"]), Affixes.of(model)
    forbidden = {*BYTE_TOKENS, *recipe.reserved}
    texts, next_id = [symbol.text for symbol in symbols], len(symbols)
    merges: dict[tuple[str, str], None] = {}
    with progress.phase("merging", recipe.vocab_size - len(vocab), "merges") as phase:
        merger = Merger(
            cells, ends, counts, symbols, forbidden, max_length=recipe.max_token_length, min_count=recipe.min_frequency
        )
        # With affixes two merges can spell one token, as `#` + `###` and the bare `##` do. Then more are needed.
        while wanted := min(recipe.vocab_size - len(vocab), len(cells)):
            known = len(texts)
            for left, right in merger.merges(wanted, phase):
                merges[texts[left], texts[right]] = None
                texts.append(affixes.join(texts[left], texts[right]))
                if texts[-1] not in vocab:
                    vocab[texts[-1]] = next_id
                    next_id += 1
            if len(texts) - known < wanted:
                break
    if len(vocab) < recipe.vocab_size:
        often = f" at least {recipe.min_frequency:,} times" if recipe.min_frequency > 1 else ""
        progress.note(
            f"the vocabulary has {len(vocab):,} tokens, not {recipe.vocab_size:,}: no other pair that may be merged "
            f"occurs{often}; train on more text, or ask for fewer"
        )
    return {**model, "vocab": vocab, "merges": [*model["merges"], *map(list, merges)]}


def _symbols(alphabet: list[str], affixes: Affixes, words: Strings) -> dict[int, str]:
    """By `code point * ROLES + role`, in order: the spelling of each character in each role that it plays."""
    places = [ord(character) * ROLES + role for character in alphabet for role in range(ROLES)]
    if any(affixes):
        played = np.zeros(CODE_POINTS * ROLES, np.uint8)
        _mark_roles(words.text, words.offsets, played)
        places = [place for place in places if played[place]]
    return {place: affixes.spell(chr(place // ROLES), place % ROLES) for place in places}


@kernel
def _mark_roles(text: Bytes, offsets: Int64s, played: Bytes) -> None:
    for word in range(len(offsets) - 1):
        position = offsets[word]
        while position < offsets[word + 1]:
            code, width = read_character(text, position)
            played[code * ROLES + role_of(position, width, offsets[word], offsets[word + 1])] = True
            position += width


@kernel
def _lay_out(text: Bytes, offsets: Int64s, order: Int64s, table: Int32s, cells: Int32s, ends: Int64s) -> int:
    """The last item of `table` serves every place beyond it."""
    cells[0], size = GAP, 1
    for index in range(len(order)):
        position = begin = offsets[order[index]]
        end = offsets[order[index] + 1]
        while position < end:
            code, width = read_character(text, position)
            symbol = table[np.uint64(min(code * ROLES + role_of(position, width, begin, end), len(table) - 1))]
            cells[np.uint64(size)] = symbol
            size += symbol != _SKIPPED
            position += width
        cells[size], ends[index] = GAP, size
        size += 1
    return size
