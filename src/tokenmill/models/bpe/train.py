"""Trains, extends and prunes a BPE vocabulary.

Trained ids and merges are those of `tokenizers`, except that affixed characters are numbered in order.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import prefetch, unsigned
from tokenmill.jit.kernels import kernel, uses
from tokenmill.models.algorithms import MAX_VOCABULARY, Decomposer, Recipe, WordEncoder
from tokenmill.models.alphabet import ROLES, add_affixes, choose_alphabet, count_characters, get_role, rank_characters
from tokenmill.models.bpe.encode import BpeEncoder, tabulate_merges
from tokenmill.models.bpe.merge import GAP, Cells, Merger, SymbolText, check_size
from tokenmill.models.bpe.ranks import NO_RANK, build_ranks, find_last_merges
from tokenmill.models.bpe.symbols import NO_ID, index_characters
from tokenmill.models.pruning import count_uses
from tokenmill.spec.models import BYTE_TOKENS, Affixes, Bpe, Model, number_tokens
from tokenmill.spec.steps import SPACE
from tokenmill.text.strings import Strings, offsets_of, read_character
from tokenmill.types import Array, Bytes, Int32s, Int64s

MAX_WORDS = {"auto": 4_000_000}

_BYTES_PER_WORD = 56
_BYTES_PER_BYTE = 17  # Its text, its cell, up to two places in the arena, and its share of the queue.
_LONG_WORD = 64
_MORE_PER_LONG_BYTE = 3  # Long words, as in DNA or unsplit documents, use the arena and the queue more fully.
_MORE_PER_PARITY_BYTE = 8  # A copy of the cells, and the languages' queues.
BYTES_PER_TOKEN = 800  # The finished vocabulary is checked in tokenmill's encoder and in the library's at once.
_BYTES_PER_TOKEN_BYTE = 5  # In a large vocabulary, tokens are nearly as long as words.
_SKIPPED = -2
_SMALL_COUNTS = (1 << 16) - 1
_PREFETCH_DISTANCE = 8

_WORDS_PER_TASK = 1 << 16


def estimate_memory(words: int, size: int, recipe: Recipe) -> int:
    text = size * _BYTES_PER_BYTE + max(size - words * _LONG_WORD, 0) * _MORE_PER_LONG_BYTE
    text += size * _MORE_PER_PARITY_BYTE * bool(recipe.parity)
    token = BYTES_PER_TOKEN + min(size // max(words, 1), _LONG_WORD) * _BYTES_PER_TOKEN_BYTE
    return words * _BYTES_PER_WORD + text + min(recipe.vocab_size, size) * token


@uses(count_characters, Merger)
def train(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    return report_shortfall(fit(model, words, counts, recipe), recipe)


@uses(count_characters, Merger)
def fit(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe) -> Bpe:
    """`train`, for a caller whose recipe is not the size that the user asked for."""
    affixes, byte_fallback = model.affixes, model.byte_fallback
    with progress.phase("preparing words"):
        alphabet = choose_alphabet(count_characters(words, counts), recipe, byte_fallback=byte_fallback)
        symbols = list_symbols(alphabet, affixes, words)
        vocab = number_tokens(dict.fromkeys([*recipe.reserved, *alphabet, *symbols.values()]))
        if len(vocab) > recipe.vocab_size:
            raise TokenmillError(
                f"a vocabulary of {recipe.vocab_size:,} cannot hold the reserved tokens and the characters with their "
                f"affixes; raise --vocab-size to at least {len(vocab):,}"
            )
        # Upstream deletes a character that has no token, and joins its neighbours. Byte tokens will keep them apart.
        table = np.full(max(symbols, default=0) + 2, GAP if byte_fallback else _SKIPPED, np.int32)
        table[list(symbols)] = [vocab[token] for token in symbols.values()]
        check_size(words.size + len(words) + 1, recipe)
        order = order_by_count(counts)
        if recipe.parity:
            languages = np.repeat(np.arange(len(recipe.parity.words)), recipe.parity.words)
            order = order[np.argsort(languages[order], kind="stable")]
        cells, ends = np.empty(words.size + len(words) + 1, np.int32), np.empty(len(words), np.int64)
        size = _lay_out(words.text, words.offsets, order, table, cells, ends)
    symbol_texts = [SymbolText(token, token[len(affixes.prefix) :], 1) for token in vocab]
    return learn_merges(
        replace(model, vocab=vocab, merges=[]), Cells(cells[:size], ends, counts[order]), symbol_texts, recipe
    )


def order_by_count(counts: Int64s) -> Int64s:
    """A stable `argsort`. Most counts fit in 16 bits, and NumPy sorts those by radix, several times as fast."""
    order = np.argsort(np.minimum(counts, _SMALL_COUNTS).astype(np.uint16), kind="stable")
    large = order[np.count_nonzero(counts < _SMALL_COUNTS) :]
    large[:] = large[np.argsort(counts[large], kind="stable")]
    return order


def learn_merges(model: Bpe, words: Cells, symbols: list[SymbolText], recipe: Recipe) -> Bpe:
    """`model` with more merges of `words`, until it has the recipe's size."""
    vocab, skipped = dict(model.vocab), len(model.affixes.prefix)
    texts, next_id, merges = [symbol.text for symbol in symbols], len(symbols), list[list[str]]()
    # It has no total, and so predicts no time: the first merges take far longer than the last.
    with progress.phase(f"merging {recipe.vocab_size - len(vocab):,} pairs", unit="merges") as phase:
        merger = _build_merger(words, symbols, recipe)
        # With affixes two merges can spell one token, as `#` + `###` and the bare `##` do. Then more are needed.
        while wanted := min(recipe.vocab_size - len(vocab), len(words.symbols)):
            known = len(texts)
            for left, right in merger.merges(wanted, phase):
                merges.append([texts[left], texts[right]])
                texts.append(text := texts[left] + texts[right][skipped:])
                next_id += vocab.setdefault(text, next_id) == next_id
            if len(texts) - known < wanted:
                break
    if next_id < len(texts):  # Then two merges may have the same texts too.
        merges = list(map(list, dict.fromkeys(map(tuple, merges))))
    return replace(model, vocab=vocab, merges=[*model.merges, *merges])


def _build_merger(words: Cells, symbols: list[SymbolText], recipe: Recipe) -> Merger:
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


def list_symbols(alphabet: list[str], affixes: Affixes, words: Strings) -> dict[int, str]:
    """By `code point * ROLES + role`, in order: the token of each character in each role that it plays."""
    places = [ord(character) * ROLES + role for character in alphabet for role in range(ROLES)]
    if any(affixes):
        played = count_characters(words, np.ones(len(words), np.int64), by_role=True)
        places = [place for place in places if played[place]]
    return {place: add_affixes(affixes, chr(place // ROLES), place % ROLES) for place in places}


@kernel
def _lay_out(text: Bytes, offsets: Int64s, order: Int64s, table: Int32s, cells: Int32s, ends: Int64s) -> int:
    """Writes the symbols of the words, in `order`, to `cells`, and where each ends to `ends`. Returns the cells used.

    `table` goes by `code point * ROLES + role`, and its last item serves every place beyond it.
    """
    cells[0], size = GAP, 1
    for index in range(len(order)):
        prefetch(offsets, 8 * order[min(index + 2 * _PREFETCH_DISTANCE, len(order) - 1)])
        prefetch(text, offsets[order[min(index + _PREFETCH_DISTANCE, len(order) - 1)]])
        position = begin = offsets[order[index]]
        end = offsets[order[index] + 1]
        while position < end:
            code, width = read_character(text, position)
            symbol = table[unsigned(min(code * ROLES + get_role(position, width, begin, end), len(table) - 1))]
            cells[unsigned(size)] = symbol
            size += symbol != _SKIPPED
            position += width
        cells[size], ends[index] = GAP, size
        size += 1
    return size


@uses(count_characters, Merger)
def train_with_byte_fallback(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """Trains a model in which characters and merges compete for ids by the tokens that they save.

    A character with a token of its own saves all but one of its bytes, each time that it occurs. A merge saves one
    token each time that it applies, and needs the merges before it and its own characters. So merges are first learned
    over all characters. Then each number of them is tried, with the best characters in the ids that are left.
    """
    totals, reserved = count_characters(words, counts), set(recipe.reserved)
    characters = [character for character in rank_characters(totals) if character not in reserved]
    size = min(recipe.vocab_size + len(characters), MAX_VOCABULARY - 1)
    full = fit(model, words, counts, replace(recipe, vocab_size=size, initial_alphabet="".join(characters)))
    savings = {character: int(totals[ord(character)]) * (len(character.encode()) - 1) for character in characters}
    if SPACE in savings:  # A decoder would not turn its byte tokens back into a space.
        savings[SPACE] = 1 << 64
    with progress.phase("weighing characters against merges"):
        merges, kept = _divide_ids(
            full.merges, _count_merge_uses(full, words, counts), savings, recipe.vocab_size - len(reserved)
        )
    if dropped := [ord(character) for character in characters if character not in kept]:
        progress.note(
            f"{len(dropped):,} characters ({totals[dropped].sum() / totals.sum():.3%} of the text) save less than "
            "a merge would, and are left to byte tokens"
        )
    vocab = number_tokens(dict.fromkeys([*recipe.reserved, *sorted(kept), *map("".join, merges)]))
    return report_shortfall(replace(model, vocab=vocab, merges=merges), recipe)


def _count_merge_uses(model: Bpe, words: Strings, counts: Int64s) -> list[int]:
    """How often each merge applies: its token occurs at the end, or goes into a later merge."""
    encoder, final = BpeEncoder(model, frozenset()), np.zeros(model.id_count, np.int64)
    for first in range(0, len(words), _WORDS_PER_TASK):
        stop = min(first + _WORDS_PER_TASK, len(words))
        ids, offsets = encoder.encode(words.slice(first, stop))
        np.add.at(final, ids, np.repeat(counts[first:stop], np.diff(offsets)))
    uses = dict(zip(model.vocab, final.tolist(), strict=True))
    for left, right in reversed(model.merges):
        uses[left] += uses[left + right]
        uses[right] += uses[left + right]
    return [uses[left + right] for left, right in model.merges]


def _divide_ids(
    merges: list[list[str]], uses: list[int], savings: dict[str, int], ids: int
) -> tuple[list[list[str]], set[str]]:
    """The first merges, and the characters, that together save most in so many `ids`."""
    ranked = sorted(savings, key=savings.__getitem__, reverse=True)
    needed: dict[str, None] = {}  # By the merges so far.
    chosen = dict.fromkeys(ranked[:ids])  # The best of the others, as far as ids are left.
    saved = best = number = best_needed = 0  # `saved` is counted from what the characters alone save.
    for taken, (merge, use) in enumerate(zip(merges, uses, strict=True), 1):
        saved += use
        for part in merge:
            if part in savings and part not in needed:
                saved += 0 if part in chosen else savings[part]
                needed[part] = chosen.pop(part, None)
        if taken + len(needed) > ids:
            break
        while taken + len(needed) + len(chosen) > ids:
            saved -= savings[chosen.popitem()[0]]
        if saved >= best:
            best, number, best_needed = saved, taken, len(needed)
    kept = set(list(needed)[:best_needed])
    others = [character for character in ranked if character not in kept]
    return merges[:number], kept.union(others[: ids - number - len(kept)])


@uses(count_characters, Merger)
def extend(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """Goes on merging from where the old merges leave each word, so that encoding reaches every new token."""
    model = model.with_tokens(choose_new_characters(model, words, counts, recipe))
    encoder = BpeEncoder(model if model.unknown_ids else model.with_unknown(None), frozenset())
    return merge_more(model, encoder, words, counts, recipe, threads)


def choose_new_characters(model: Model, words: Strings, counts: Int64s, recipe: Recipe) -> dict[str, int]:
    """Gives up to half of the new ids to the commonest characters that have no token."""
    vocab, totals = model.vocab, count_characters(words, counts)
    symbols = list_symbols(list(map(chr, np.flatnonzero(totals).tolist())), model.affixes, words)
    ranked = sorted(symbols, key=lambda place: (-totals[place // ROLES], place))
    missing = [token for token in dict.fromkeys(symbols[place] for place in ranked) if token not in vocab]
    return number_tokens(missing[: (recipe.vocab_size - len(vocab) + 1) // 2], model.id_count)


def merge_more(model: Bpe, encoder: WordEncoder, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """Learns merges between the tokens that `encoder` gives. Its fallback tokens for missing characters never merge."""
    with progress.phase("encoding words with the old vocabulary"):
        order = order_by_count(counts)
        tasks = np.array_split(order, len(order) // _WORDS_PER_TASK + 1)
        parts = list(ordered_map(lambda task: encoder.encode(words.take(task)), tasks, threads))
        ids = np.concatenate([ids for ids, _ in parts]).view(np.int32)
        ends = np.cumsum(np.concatenate([np.diff(offsets) for _, offsets in parts]))
        check_size(len(ids) + len(ends) + 1, recipe)
        ids[np.isin(ids, encoder.fallback_ids)] = GAP
        cells = np.insert(ids, np.append(0, ends), GAP)
        del parts, ids
    affixes = model.affixes
    symbol_texts = [SymbolText("", "", 0)] * model.id_count
    for token, index in model.vocab.items():
        bare = token.removeprefix(affixes.prefix).removesuffix(affixes.suffix)
        symbol_texts[index] = SymbolText(token, token[len(affixes.prefix) :], len(bare))
    # Remaking an old token would add none, and could set off old merges that the cells do not show.
    recipe = replace(recipe, reserved=tuple(model.vocab))
    laid_out = Cells(cells, ends + np.arange(1, len(ends) + 1), counts[order])
    return report_shortfall(learn_merges(model, laid_out, symbol_texts, recipe), recipe)


def build_decomposer(old: Bpe, new: Bpe) -> Decomposer:
    """Undoes the new merges. A new character is its byte tokens, or else unknown."""
    affixes = new.affixes
    halves = {affixes.join(left, right): (left, right) for left, right in reversed(new.merges)}

    @cache
    def decompose(token: str) -> list[int]:
        if token in old.vocab:
            return [old.vocab[token]]
        if token in halves:
            return decompose(halves[token][0]) + decompose(halves[token][1])
        fallback = [old.vocab[BYTE_TOKENS[byte]] for byte in token.encode() if BYTE_TOKENS[byte] in old.vocab]
        return fallback if old.byte_fallback and len(fallback) == len(token.encode()) else old.unknown_ids

    return decompose


class _Tree(NamedTuple):
    """How each id is made."""

    is_symbol: Array  # Whether words start from it: a character, a byte or the unknown token.
    halves: Int32s  # The two ids that are merged last, or NO_ID twice.
    lengths: Int64s  # In symbols.


def prune(model: Bpe, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    """Shrinks a BPE vocabulary by leaf pruning: a token goes only after all the tokens that are built from it.

    A token is always made by the same merge: see `find_last_merges`. Dropping a token costs one more token for each
    time that it is made, on the way to longer ones too. If "the" is "th" + "e" and is used 90 times, and "th" is used
    10 times, then "the" saves 90 tokens and "th" saves 100. So a part never saves less than its whole, and the tokens
    that save most are a vocabulary in which each one can still be made.
    """
    encoder = BpeEncoder(model, frozenset())
    is_symbol, halves, lengths = _build_tree(model, encoder.fallback_ids)
    is_merged = halves[:, 0] != NO_ID
    levels = [np.flatnonzero(is_merged & (lengths == length)) for length in np.unique(lengths[is_merged])]

    savings = count_uses(encoder, words, counts, len(fixed), threads)
    for level in reversed(levels):
        np.add.at(savings, halves[level], savings[level, None])
    if model.byte_fallback:  # A character stands for its bytes.
        savings[is_symbol] *= np.maximum(Strings.of(model.vocab).lengths[is_symbol] - 1, 1)

    # Of equal savings the lower id wins, as it was commoner in the old corpus. But no token comes before its parts.
    turns = np.arange(len(fixed))
    for level in levels:
        turns[level] = np.maximum(level, turns[halves[level]].max(axis=1))
    order = np.lexsort((lengths, turns, -savings, ~fixed))
    reachable = fixed | is_symbol | is_merged | model.ignore_merges  # With that option, a whole word needs no merge.
    return np.sort(order[reachable[order]][:size])


def _build_tree(model: Bpe, fallback_ids: list[int]) -> _Tree:
    merges, count = tabulate_merges(model, model.affixes, frozenset()), len(model.vocab)
    is_symbol = np.isin(
        np.arange(count), np.append(index_characters(model.vocab, model.affixes, frozenset()), fallback_ids)
    )
    symbols, lengths = _expand_to_symbols(merges, is_symbol)
    last = find_last_merges(build_ranks(merges), symbols, offsets_of(lengths), np.arange(count, dtype=np.int32))
    halves = np.full((count, 2), NO_ID, np.int32)
    halves[last != NO_RANK] = merges[last[last != NO_RANK], :2]
    return _Tree(is_symbol, halves, lengths)


def _expand_to_symbols(merges: Int32s, is_symbol: Array) -> tuple[Int32s, Int64s]:
    """The symbols of each token in turn, and their number. Any merge that leads to a token gives the same."""
    halves, lengths = np.zeros((len(is_symbol), 2), np.int32), is_symbol.astype(np.int64)
    while len(ready := merges[lengths[merges[:, :2]].all(axis=1) & (lengths[merges[:, 2]] == 0)]):
        made, first = np.unique(ready[:, 2], return_index=True)
        halves[made] = ready[first, :2]
        lengths[made] = lengths[halves[made]].sum(axis=1)
        merges = merges[lengths[merges[:, 2]] == 0]
    # Each token is split into its halves, which take their places in it, until only symbols are left.
    symbols, tokens = np.empty(lengths.sum(), np.int32), np.flatnonzero(lengths)
    places = offsets_of(lengths)[tokens]
    while len(tokens):
        done = is_symbol[tokens]
        symbols[places[done]] = tokens[done]
        (left, right), places = halves[tokens[~done]].T, places[~done]
        tokens, places = np.append(left, right), np.append(places, places + lengths[left])
    return symbols, lengths
