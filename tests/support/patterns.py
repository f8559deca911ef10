"""Random regexes, and texts in which they often match."""

ALPHABET = "aabbAB11٣  \n\r\t.'_éÉ中😀\u0301kK"

_SINGLE = [*"aabb1 é中.", r"\n", r"\.", "'", r"\s", r"\S", r"\d", r"\w", r"\p{L}", r"\p{N}", r"\p{Han}", r"[\r\n]"]
_SINGLE += [r"[^\s\p{L}\p{N}]", r"[\p{L}&&[^\p{Han}]]", r"[^(\s|[.,])]", "(?i:a)", "(?i:k)", "(?i:[^k])"]
_PLACES = ["^", "$", r"\A", r"\z", r"\Z", r"\b", r"\B", r"(?<=\s)", "(?<!a)"]
_AT_LEAST_ONCE = ["+", "+", "+?", "++", "{2}", "{1,3}", "{1,3}?", "{2,}", "{1,2}+"]
_MAYBE = ["?", "*", "??", "*?", "?+", "*+", "{0,2}"]


def random_pattern(rng, depth=2, *, solid=False):
    """A `solid` one never matches the empty string, so that it may be repeated."""
    options = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        parts = [_part(rng, depth, solid=solid and not place) for place in range(rng.randint(1, 3))]
        options.append("".join(rng.sample(parts, len(parts))))
    return "|".join(options)


def _part(rng, depth, *, solid):
    if not solid and rng.random() < 0.2:
        looks = depth and rng.random() < 0.6
        return f"(?{rng.choice('=!')}{random_pattern(rng, depth - 1)})" if looks else rng.choice(_PLACES)
    repeat = rng.choice(_AT_LEAST_ONCE + _MAYBE * (not solid)) if rng.random() < 0.45 else ""
    if depth and rng.random() < 0.25:
        body = random_pattern(rng, depth - 1, solid=solid or bool(repeat))
        return f"({rng.choice(['', '?:', '?>'])}{body}){repeat}"
    return rng.choice(_SINGLE) + repeat


def random_texts(rng, count, alphabet=ALPHABET):
    """Short, because the library backtracks."""
    subsets = (rng.sample(alphabet, rng.randint(1, min(len(alphabet), 8))) for _ in range(count))
    return ["".join(rng.choices(subset, k=rng.randint(0, 12))) for subset in subsets]
