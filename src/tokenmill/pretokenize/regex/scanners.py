"""Mask scanners for the patterns of GPT-2, Llama 3, o200k, DeepSeek and BLOOM, and for digits: see `masks`."""

from dataclasses import replace

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    bytes_equal,
    clear_lowest,
    low_bits,
    lowest_bit,
    rarely,
    shift_right,
)
from tokenmill.jit.kernels import inline, kernel, only_for
from tokenmill.jit.replay import replayable
from tokenmill.pretokenize.classes import Classifier, Planes, get_plane, is_in_class
from tokenmill.pretokenize.regex.masks import (
    APOSTROPHE,
    LETTER,
    NUMBER,
    SPACE,
    WHITESPACE,
    get_classes,
    mask_before_visible,
    mask_newlines,
    measure_contraction,
    start_characters,
    start_groups,
    start_whitespace,
)
from tokenmill.pretokenize.sections import Words
from tokenmill.text.bits import after, before, clear_bit, extend_runs, has_bit, mask_continuations, set_bit
from tokenmill.types import Bits, Bytes

_UPPER, _LOWER, _MARK = range(WHITESPACE + 1, WHITESPACE + 4)  # Planes. LETTER has only the letters without case.
_SLASH = ord("/")

_LAST_ASCII = 0x7F
_ONLY_CLASS = 1


@replayable
def split_gpt2(classifier: Classifier, words: Words) -> Words:
    """The classes are letters, numbers and whitespace."""
    text, starts = words.sections.text, replay.copy(words.starts)
    _scan_gpt2(text, words.sections.size, classifier.planes(words.sections), words.starts, starts)
    return replace(words, starts=starts)


@replayable
def split_llama3(classifier: Classifier, most_digits: int, words: Words) -> Words:
    """The classes are letters, numbers and whitespace."""
    text, starts = words.sections.text, replay.copy(words.starts)
    _scan_llama3(text, words.sections.size, classifier.planes(words.sections), words.starts, most_digits, starts)
    return replace(words, starts=starts)


@replayable
def split_cased(classifier: Classifier, most_digits: int, contractions: bool, words: Words) -> Words:
    """For o200k and Tekken, which split words by case.

    Their words of letters are `prefix? upper* lower+ contraction?`, or failing that `prefix? upper+ lower*
    contraction?`. Letters without case, and marks, count as both upper and lower. Marks count as punctuation too.

    The classes are letters without case, numbers, whitespace, upper case, lower case and marks.
    """
    starts, planes = replay.copy(words.starts), classifier.planes(words.sections)
    _scan_cased(words.sections.text, planes, words.starts, most_digits, contractions, starts)
    return replace(words, starts=starts)


@replayable
def split_deepseek(classifier: Classifier, words: Words) -> Words:
    """The classes are letters, symbols and whitespace."""
    starts = replay.copy(words.starts)
    _scan_deepseek(words.sections.text, classifier.planes(words.sections), words.starts, starts)
    return replace(words, starts=starts)


@replayable
def split_groups(classifier: Classifier, most_digits: int, words: Words) -> Words:
    """The one class is the digits."""
    starts = replay.copy(words.starts)
    _scan_groups(words.sections.text, classifier.planes(words.sections), words.starts, most_digits, starts)
    return replace(words, starts=starts)


@replayable
def split_spaced(classifier: Classifier, words: Words) -> Words:
    """The one class is what words are made of."""
    starts = replay.copy(words.starts)
    _scan_spaced(words.sections.text, classifier.planes(words.sections), words.starts, starts)
    return replace(words, starts=starts)


@only_for(split_gpt2)
@kernel
def _scan_gpt2(text: Bytes, size: int, planes: Planes, boundaries: Bits, starts: Bits) -> None:
    """Adds to `starts` by GPT-2's pattern. A word starts wherever none goes on.

    text     a b _ _ c 1
    goes_on  0 1 0 1 1 0
    starts   1 0 1 0 0 1     The last space before "c" is then given back: "ab", " ", " c", "1".
    """
    old_letter = old_number = old_white = old_other = old_space = 0
    for block in range(len(boundaries) - 1):
        letter, number, white, other = get_classes(planes, block)
        space = bytes_equal(text, block * BLOCK, SPACE)
        goes_on = (
            letter & after(letter, old_letter)  # \p{L}+
            | number & after(number, old_number)  # \p{N}+
            | other & after(other, old_other)  # [^\s\p{L}\p{N}]+
            | white & after(white, old_white)  # \s+
            | after(space, old_space)  # The ` ?` before each of the first three.
        )
        starts[block] |= ~goes_on
        start_characters(text, block, white & mask_before_visible(planes, boundaries, block), starts)  # \s+(?!\S)
        old_letter, old_number, old_white, old_other, old_space = letter, number, white, other, space
        if block:
            _end_contractions(text, size, boundaries, block - 1, False, starts)
    _end_contractions(text, size, boundaries, len(boundaries) - 2, False, starts)


@only_for(split_llama3)
@kernel
def _scan_llama3(text: Bytes, size: int, planes: Planes, boundaries: Bits, most_digits: int, starts: Bits) -> None:
    """Adds to `starts` by Llama 3's pattern. With N for a newline:

    text         ( a ) ; N _ _ b
    punctuation  1 0 1 0 0 0 0 0     The first of each run, which is the prefix if a letter follows.
    absorbed     0 0 0 0 1 0 0 0
    starts       1 0 1 0 0 1 1 0     "(a", ");N", " ", " b"
    """
    old_letter = old_other = old_space = old_absorbed = old_prefix = 0
    old_white = (0, 0, 0)
    for block in range(len(boundaries) - 1):
        base, joined = block * BLOCK, ~boundaries[block]
        letter, _, _, other = get_classes(planes, block)
        space = bytes_equal(text, base, SPACE)
        absorbed = extend_runs(after(other, old_other | old_absorbed), mask_newlines(text, base) & joined)  # [\r\n]*
        punctuation = other & ~(after(other | space, old_other | old_space) & joined)
        prefix = punctuation | extend_runs(
            after(punctuation, old_prefix), mask_continuations(text, base)
        )  # All its bytes.
        white = start_whitespace(text, planes, boundaries, block, absorbed, old_white, starts)
        prefix |= white[0]
        starts[block] |= (
            punctuation  # ` ?[^\s\p{L}\p{N}]+`, unless the space starts it.
            | letter & ~after(letter | prefix, old_letter | old_prefix)  # [^\r\n\p{L}\p{N}]?\p{L}+
        )
        start_groups(text, planes, boundaries, block, NUMBER, most_digits, starts)  # \p{N}{1,3}
        old_letter, old_other, old_space, old_absorbed, old_prefix = letter, other, space, absorbed, prefix
        old_white = white
        if block:
            _end_contractions(text, size, boundaries, block - 1, True, starts)
    _end_contractions(text, size, boundaries, len(boundaries) - 2, True, starts)


@only_for(split_deepseek)
@kernel
def _scan_deepseek(text: Bytes, planes: Planes, boundaries: Bits, starts: Bits) -> None:
    """Adds to `starts` by the last of DeepSeek's three patterns. Digits and controls, the `rest`, match nothing.

    text     . a é 1 2 b + +
    led      0 1 0 0 0 0 0 0     The ASCII letters that one ASCII symbol leads.
    starts   1 0 1 1 1 0 1 0     ".a", "é", "1", "2b", "++"
    """
    old_symbol = old_space = old_absorbed = old_leader = old_led = old_rest = old_joiner = 0
    old_white = (0, 0, 0)
    for block in range(len(boundaries) - 1):
        base, joined = block * BLOCK, ~boundaries[block]
        letter, symbol, _, rest = get_classes(planes, block)
        space, narrow = bytes_equal(text, base, SPACE), bytes_between(text, base, 0, _LAST_ASCII)
        absorbed = extend_runs(after(symbol, old_symbol | old_absorbed), mask_newlines(text, base) & joined)  # [\r\n]*
        punctuation = symbol & ~(after(symbol | space, old_symbol | old_space) & joined)
        leader = punctuation & narrow
        led = extend_runs(after(leader, old_leader | old_led), letter & narrow & joined)  # [!-/:-@...][A-Za-z]+
        white = start_whitespace(text, planes, boundaries, block, absorbed, old_white, starts)
        joiner = letter & ~led | white[0] | rest
        starts[block] |= (
            punctuation  # ` ?[\p{P}\p{S}]+`, unless the space starts it.
            | letter & ~led & ~after(joiner, old_joiner)  # [^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+
            | rest & ~after(rest, old_rest)  # The text between matches,
        )
        next_letter = get_plane(planes, block + 1, LETTER) & ~boundaries[block + 1]
        start_characters(text, block, rest & before(letter & joined, next_letter), starts)  # but for a prefix.
        old_symbol, old_space, old_absorbed, old_leader, old_led = symbol, space, absorbed, leader, led
        old_rest, old_joiner, old_white = rest, joiner, white


@only_for(split_groups)
@kernel
def _scan_groups(text: Bytes, planes: Planes, boundaries: Bits, most_digits: int, starts: Bits) -> None:
    r"""Adds to `starts` the matches of `\p{N}{1,3}`, and the text between them."""
    old_digits = 0
    for block in range(len(boundaries) - 1):
        digits = get_plane(planes, block, _ONLY_CLASS)
        starts[block] |= after(digits, old_digits) & ~digits
        start_groups(text, planes, boundaries, block, _ONLY_CLASS, most_digits, starts)
        old_digits = digits


@only_for(split_spaced)
@kernel
def _scan_spaced(text: Bytes, planes: Planes, boundaries: Bits, starts: Bits) -> None:
    r"""Adds to `starts` the matches of a pattern such as ` ?[^\s.,]+`, and the text between them."""
    old_members = old_space = 0
    for block in range(len(boundaries) - 1):
        members, space = get_plane(planes, block, _ONLY_CLASS), bytes_equal(text, block * BLOCK, SPACE)
        next_members = get_plane(planes, block + 1, _ONLY_CLASS) & ~boundaries[block + 1]
        starts[block] |= (
            space & before(members & ~boundaries[block], next_members)  # A match with the space,
            | members & ~after(members | space, old_members | old_space)  # one without,
            | ~members & after(members, old_members)  # and what follows either.
        )
        old_members, old_space = members, space


@inline
def _end_contractions(text: Bytes, size: int, boundaries: Bits, block: int, any_case: bool, starts: Bits) -> None:
    """Mends `starts` for the `'s|'t|'re|'ve|'m|'ll|'d` that begin in a block, once the next block is scanned too.

    Contractions are the patterns' first choice, so one that begins where a word starts is that whole word.
    """
    apostrophes = bytes_equal(text, block * BLOCK, APOSTROPHE)
    if rarely(apostrophes):
        apostrophes &= starts[block] & low_bits(size - block * BLOCK)
        while apostrophes:
            position = block * BLOCK + lowest_bit(apostrophes)
            length = measure_contraction(text, boundaries, position, any_case)
            if length:
                clear_bit(starts, position + 1)
                set_bit(starts, position + length)
            apostrophes = clear_lowest(apostrophes)


@only_for(split_cased)
@kernel
def _scan_cased(
    text: Bytes, planes: Planes, boundaries: Bits, most_digits: int, contractions: bool, starts: Bits
) -> None:
    """Adds the pattern's words to `starts`.

    text     . a B C d 中 E ' s f
    suffix   0 0 0 0 0 0  0 1 1 0
    lowered  0 1 0 0 1 1  0 0 0 0     Where `lower+` has begun, so that upper case ends the word.
    starts   1 0 1 0 0 0  1 0 0 1     ".a", "BCd中", "E's", "f"
    """
    old_letter = old_prefix = old_lowered = old_caseless = spilled = 0
    old_symbols, old_white = (0, 0, 0, 0), (0, 0, 0)
    for block in range(len(boundaries) - 1):
        base, joined = block * BLOCK, ~boundaries[block]
        caseless, _, _, other = get_classes(planes, block)
        upper, lower, mark = (
            get_plane(planes, block, _UPPER),
            get_plane(planes, block, _LOWER),
            get_plane(planes, block, _MARK),
        )
        symbols = _mask_symbols(text, base, other & ~(upper | lower | mark), mark, joined, old_symbols)
        symbol, space, _, absorbed = symbols
        caseless |= mark & ~symbol
        letter, suffix = upper | lower | caseless, 0
        if contractions:
            suffix, spilled = _mask_suffixes(text, boundaries, base, after(letter, old_letter) & joined, spilled)
            letter, upper, lower = letter & ~suffix, upper & ~suffix, lower & ~suffix
        punctuation = symbol & ~suffix & ~(after(symbol | space, old_symbols[0] | old_symbols[1]) & joined)
        prefix = punctuation | extend_runs(
            after(punctuation, old_prefix), mask_continuations(text, base)
        )  # All its bytes.
        white = start_whitespace(text, planes, boundaries, block, absorbed, old_white, starts)
        prefix |= white[0]
        lowered = lower | extend_runs(after(lower, old_lowered), caseless & joined)
        starts[block] |= (
            punctuation  # ` ?[^\s\p{L}\p{N}]+`, unless the space starts it.
            | letter & ~after(letter | prefix, old_letter | old_prefix)  # The first word in a run of letters.
            | upper & after(lowered, old_lowered)  # The later ones.
        )
        _start_last_capitals(planes, boundaries, base, upper & after(caseless, old_caseless), starts)
        start_groups(text, planes, boundaries, block, NUMBER, most_digits, starts)  # \p{N}{1,3}
        old_letter, old_prefix, old_lowered, old_caseless = letter, prefix, lowered, caseless
        old_symbols, old_white = symbols, white


@inline
def _mask_symbols(
    text: Bytes, base: int, other: int, mark: int, joined: int, old: tuple[int, int, int, int]
) -> tuple[int, int, int, int]:
    r"""For ` ?[^\s\p{L}\p{N}]+[\r\n/]*`: its symbols, the spaces, the symbols that are no prefix, and its `[\r\n/]*`.

    A mark after one symbol is a letter with a prefix. After two, or after a space and one, it is one more symbol: the
    run is `sure`. It may then absorb a newline and slashes, which decides what is a first symbol after those. Each bit
    depends only on earlier ones, so repeating the arithmetic settles them all, and without marks once is enough.
    """
    old_symbol, old_space, old_sure, old_absorbed = old
    space, newline = bytes_equal(text, base, SPACE), mask_newlines(text, base)
    absorbable, leads = (newline | bytes_equal(text, base, _SLASH)) & joined, ~mask_continuations(text, base)
    sure = 0
    while True:
        absorbed = extend_runs(newline & after(other | sure, old_symbol) | after(0, old_absorbed), absorbable)
        free, assumed = other & ~absorbed, sure
        seeds = free & leads & after(free | space, old_symbol | old_space) | after(0, old_sure)
        sure = extend_runs(seeds, (free | mark) & joined)
        if not (sure ^ assumed) & mark:
            return free | sure, space, sure, absorbed


@inline
def _mask_suffixes(text: Bytes, boundaries: Bits, base: int, after_letter: int, suffix: int) -> tuple[int, int]:
    """The bytes of the contractions that end words, in this block and in the next. `suffix` came from the last."""
    apostrophes, spilled = bytes_equal(text, base, APOSTROPHE) & after_letter, 0
    while apostrophes:
        bit = lowest_bit(apostrophes)
        if not (after(suffix, 0) >> bit) & 1:  # A word takes only one.
            taken = low_bits(measure_contraction(text, boundaries, base + bit, True))
            suffix |= taken << bit
            spilled = shift_right(shift_right(taken, 1), BLOCK - 1 - bit)
        apostrophes = clear_lowest(apostrophes)
    return suffix, spilled


@inline
def _start_last_capitals(planes: Planes, boundaries: Bits, base: int, capitals: int, starts: Bits) -> None:
    """`capitals` follow a letter without case. If no letter follows their run, `lower+` backtracks to that one.

    So "中ABc" is one word, but "中AB" is two.
    """
    while capitals:
        first = end = base + lowest_bit(capitals)
        while is_in_class(planes, end, _UPPER) and not has_bit(boundaries, end):
            end += 1
        goes_on = (
            is_in_class(planes, end, _LOWER) or is_in_class(planes, end, LETTER) or is_in_class(planes, end, _MARK)
        )
        if has_bit(boundaries, end) or not goes_on:
            set_bit(starts, first)
        capitals = clear_lowest(capitals)
