"""The vocabulary in which a tokenizer.json describes its pipeline."""

from tokenmill.types import Json

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = _CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
QWEN2 = LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
O200K = "|".join(
    [
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _WHITESPACE,
    ]
)

_MEMBERS = ("normalizers", "pretokenizers", "processors", "decoders")


def flatten(component: Json | None) -> list[Json]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with every `Sequence` unpacked."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for key in _MEMBERS for member in component.get(key, ()) for step in flatten(member)]
