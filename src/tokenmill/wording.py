"""Messages name options as flags. A Python caller is shown keywords instead: `--max-words 500` as `max_words=500`."""

import re

_SWITCHES = ("overwrite", "append", "chat", "parse_special", "no_header", "copy")
_KEYWORDS = {"bos_token": "bos", "eos_token": "eos"}
# The word after a flag is its value if it has a digit, is quoted, is in capitals, or is one of these.
_CHOICES = (
    "skip|fail|replace|auto|pipeline|line|file|csv|none|pad|drop|split|truncate|concat|best-fit|document|first|last|"
    "all|assistant|mistral|gemma|bert|unigram|arrow|megatron-bridge|megatron|olmo|nanotron|llmc|nanogpt|"
    "jsonl|parquet|"
    "sentencepiece|tiktoken|gguf"
)
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`)"""
_VALUE = rf"{_QUOTED}|[\w-]*\d[\w-]*|[A-Z]+\b|(?:{_CHOICES})\b"
# A flag inside quotes is the user's text, or part of a whole command, and stays.
_FLAG = re.compile(rf"{_QUOTED}|(?<![^ (])--(?P<name>[a-z][a-z-]*)(?![\w/-]|\.\w)(?: (?P<value>{_VALUE}))?")
_COLUMNS = re.compile(rf"{_QUOTED}|(?P<flags>--column {_QUOTED}(?: --column {_QUOTED})+)")
_TEMPLATE_ARG = re.compile(rf"{_QUOTED}|(?P<flag>--template-arg)\b(?: (?P<name>\w+)=(?P<value>[\w-]+))?")

_as_flags = False


def use_flags(flags: bool = True) -> None:
    """Leaves messages as they are written. The command calls this."""
    global _as_flags
    _as_flags = flags


def for_caller(message: str) -> str:
    """`message` with its options spelled as this process would have to give them."""
    if _as_flags:
        return message
    return _FLAG.sub(_as_keyword, _COLUMNS.sub(_as_list, _TEMPLATE_ARG.sub(_as_dict, message)))


def _as_dict(found: re.Match[str]) -> str:
    argument = {found["name"]: found["value"]} if found["name"] else ""
    return f"template_args={argument}" if found["flag"] else found[0]


def _as_list(found: re.Match[str]) -> str:
    return f"column=[{', '.join(re.findall(_QUOTED, found['flags']))}]" if found["flags"] else found[0]


def _as_keyword(found: re.Match[str]) -> str:
    if not found["name"]:
        return found[0]
    name, value = found["name"].replace("-", "_"), found["value"] or ""
    if name in _SWITCHES or name.startswith("no_"):
        switch = f"{name}=True" if name in _SWITCHES else f"{name.removeprefix('no_')}=False"
        return f"{switch} {value}".rstrip()
    if value and not (value.isdigit() or (value.isalpha() and value.isupper()) or value[0] in "'\""):
        value = repr(value)
    return f"{_KEYWORDS.get(name, name)}={value}"
