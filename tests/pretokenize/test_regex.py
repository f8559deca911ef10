"""The general matcher against the library, and the mask scanners against the general matcher."""

import random

import pytest
from support import pipelines as p
from support.patterns import ALPHABET, random_pattern, random_texts
from support.text import messy_documents

from tokenmill.pretokenize.classes import BEHAVIORS
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.regex.families import find_scanner
from tokenmill.pretokenize.regex.matcher import TILE, Matcher
from tokenmill.pretokenize.regex.steps import SplitAtMatches
from tokenmill.pretokenize.regex.syntax import parse
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels


def is_compiled_and_same(pattern, texts, behavior="Isolated", invert=False):
    """Checks the pattern in a Split and in a Replace."""
    split = p.assert_same_words(p.make_spec(None, p.split(pattern, behavior, invert=invert)), texts)
    replace = p.assert_same_words(p.make_spec(p.replace(pattern, "<é>" if invert else " ", kind="Regex")), texts)
    return split.is_compiled and replace.is_compiled


def test_random_patterns():
    rng = random.Random(0)
    compiled = 0
    for _ in range(150):
        pattern, texts = random_pattern(rng), random_texts(rng, 30)
        compiled += is_compiled_and_same(pattern, texts, rng.choice(BEHAVIORS), rng.random() < 0.5)
    assert compiled >= 140


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("pattern", ["a", "a+", "a{1,2}", "a*", "(?=b)|a", "ab|é", ""])
def test_every_behavior(pattern, behavior, invert):
    assert is_compiled_and_same(pattern, random_texts(random.Random(1), 200, "aabé"), behavior, invert)


@pytest.mark.parametrize(
    "pattern",
    [
        *[r"\p{N}{1,3}+", "a{2}?b", "a{,2}", "a{1,2}?", "a{", "a{,}", "a?+a", "(?>a|ab)1", "(?>(?>a+)b|a)+1?"],
        *["^", "$", r"\A.", r".\z", r"\Z", r"\b", r"\B", r"\R", "(?m:.)", "(?<=a)b", "(?<![ab])1", "(?<name>a)b"],
        *["a(?i)b|1", "(?i)k(?-i)a", "(?i:[^k])", r"(?i)\p{Lu}", "[]a]", "[^]a]+", "[[:upper:]1]", r"[\w]+", r"\w+"],
        *[r"\x61\x{62}|\u00e9", r"\t|\-|\]", r"[\p{L}&&[^\p{Han}]]+", r"[^(\s|[.,])]+", r"\A +| +\z| +(?= )"],
    ],
)
def test_what_oniguruma_reads_in_its_own_way(pattern):
    texts = ["1234567", "a{,}", "a\r\n\n", "aab aaab", *random_texts(random.Random(2), 300, ALPHABET + "]{-²\u212a")]
    assert is_compiled_and_same(pattern, texts)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (r"(a)\1", r"\1"),
        ("(?<=ab)1", "lookbehind"),
        ("(?:a|)*b", "may be empty"),
        ("(?i:ss)", "ß"),
        ("(?i:the|last)", "'st' under (?i)"),
        (r"(?i:[\p{Ll}])", "ß"),
        ("(?x) a", "(?x"),
        ("a{2,1}", "reversed"),
        (".{20}a", "states"),
        ("a{5000}", "states"),
    ],
)
def test_other_patterns_run_in_the_library_and_say_why(pattern, reason, capsys):
    assert not is_compiled_and_same(pattern, ["ß ss aa1 ab1", *random_texts(random.Random(3), 20)])
    assert reason in capsys.readouterr().err


def words_of(step, texts):
    return step(Words.whole(Sections.of(Batch(Strings.of(texts))))).to_list()


@pytest.mark.parametrize("filler", [0, 500], ids=["tiles", "runs"])
@pytest.mark.parametrize("pattern", [*p.patterns_of("command-cohere2")[:1], *p.patterns_of("superbpe-paper")])
def test_a_million_digits_are_grouped_from_the_right(pattern, filler):
    """No lane ever guesses its state here, and a matcher that looked ahead from each digit would not finish."""
    count = 1_000_000 if not filler else 3 * TILE + 1
    words = words_of(SplitAtMatches(Matcher(parse(pattern)), "Isolated", False), ["7" * count, "e" * filler * 1000])
    assert words[: count // 3 + 1] == [b"7", *[b"777"] * (count // 3)]


@pytest.mark.parametrize("pattern", [r"\d{1,3}(?=(?:\d{3})*\b)", "[0-9][0-9][0-9]", " {2,}", r"(?<=\w)\d\b|٣$"])
def test_sparse_matches(pattern):
    texts = [text + "e" * 40 * len(text) for text in random_texts(random.Random(4), 200, "111٣  é\n")]
    assert is_compiled_and_same(pattern, [*texts, *(text[::-1] for text in texts)])


SCANNED = ["glm-4", "qwen3", "qwen3.5", "nanochat", "gpt-oss", "mistral-tekken", "deepseek-v3", "bloom"]
# Where the families differ: marks after symbols, slashes after newlines, capitals after letters without case.
HARD = ("\u0301", "\u0301", "!", "/", "\n", " ", "中", "A", "b", "'s", "'LL", "'ſ", "1", "\x01", "é", "。", "\u3000")


@pytest.mark.parametrize(
    "pattern",
    [
        *(pattern for name in SCANNED for pattern in p.patterns_of(name) if "龥" not in pattern),
        p.patterns_of("glm-4")[0].replace("{1,3}", "{1,5}").replace(r"\p{N}", r"\d"),
        p.patterns_of("gpt-oss")[0].replace("{1,3}", "{1,2}"),
    ],
    ids=lambda pattern: str(len(pattern)),
)
def test_scanners_agree_with_the_general_matcher(pattern):
    rng, tree = random.Random(5), parse(pattern)
    texts = messy_documents(6, 1500)
    texts += ["".join(rng.choices(rng.sample(HARD, rng.randint(2, 7)), k=rng.randint(1, 90))) for _ in range(4000)]
    general = SplitAtMatches(Matcher(tree), "Isolated", False)
    assert words_of(find_scanner(tree).split, texts) == words_of(general, texts)


@pytest.mark.parametrize("name", SCANNED)
def test_a_pattern_that_is_nearly_of_a_family_is_not_taken_for_it(name):
    pattern, texts = p.patterns_of(name)[-1], messy_documents(7, 150, HARD)
    changes = [(r"\p{L}", r"\p{Ll}"), (r"\s", "[ \t]"), ("+", "++"), ("+", "+?"), ("?", "?+"), ("*", "*+"), ("s", "x")]
    for old, new in changes:
        for place in [at for at in range(len(pattern)) if pattern.startswith(old, at)]:
            changed = pattern[:place] + new + pattern[place + len(old) :]
            if p.is_pattern(changed) and is_scanned(changed):
                p.assert_same_words(p.make_spec(None, p.split(changed)), texts)
    assert is_scanned(pattern) and not is_scanned(pattern + "(?=a)")


@pytest.mark.parametrize("keeps_rest", [False, True])
@pytest.mark.parametrize("pattern", [*p.patterns_of("clip"), r"[\w]+|[^\w\s]+", r"a1|a1b|1'|[ab]+|\d|'", r"\p{L}+"])
def test_fixed_words_and_runs_of_classes(pattern, keeps_rest):
    rng, pieces = random.Random(8), ["<|endoftext|>", "<|startoftext", "|>", "'s", "'re", *"'ab1 é!\n"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 30))) for _ in range(500)]
    step = p.split(pattern) if keeps_rest else p.split(pattern, "Removed", invert=True)
    for before in ([], [p.split("b", "MergedWithNext", kind="String")]):
        pipeline = p.assert_same_words(p.make_spec(None, p.sequence("pretokenizers", *before, step)), texts)
        assert not pipeline.has_unbounded_context


def is_scanned(pattern):
    return not Pipeline(p.typed(p.make_spec(None, p.split(pattern))), parse_special=True).has_unbounded_context
