"""Reads tiktoken's ranks as a tokenizer.json with the same ids: a rank file, or Mistral's tekken.json."""

import base64
import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.spec.definition import Config
from tokenmill.spec.models import Bpe, number_tokens
from tokenmill.spec.presets import build_byte_level
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import BYTE_CHARACTERS, LLAMA3, MATCH_ALL_TEXT, ByteLevel, Regex, Split, Template, chain
from tokenmill.tokenizer.folder import read_settings
from tokenmill.types import Json

RANK_LINE = re.compile(rb"\s*[A-Za-z0-9+/=]+[ \t]+\d+[ \t]*[\r\n]")
WHOLE_TEXT = r"(?s).+"  # The pattern of a tokenizer that does not split.

_LLAMA3_DIGEST = "50c68c779195ea98c99157c6fd4ea34b38b1b924d17922d3fe965f9fd8e44cb0"  # Of its tokens.
_LLAMA3_SPECIALS = (
    "begin_of_text end_of_text reserved_special_token_0 reserved_special_token_1 finetune_right_pad_id step_id "
    "start_header_id end_header_id eom_id eot_id python_tag image"
)
_OLD_TEKKEN_SPECIALS = (  # Files before version 8 leave these to Mistral's library.
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_ROLES = {  # Those of mistral-common, of Llama 3's own code, and of tiktoken.
    "bos_token": ("<s>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>"),
    "pad_token": ("<pad>",),
}
_SINGLE = r"\\[pP]\{\w+\}|\\.|\[(?:\\.|[^\]\\])+\]"  # A part of a regex that matches one character.
_DIALECT = re.compile(rf"((?:{_SINGLE})\{{[\d,]+\}})\+|{_SINGLE}|[$^]")
_TO_BYTE_LEVEL = dict(enumerate(BYTE_CHARACTERS))


def convert_ranks(content: bytes, config: Config, path: Path) -> tuple[Json, Config]:
    """A rank file holds only tokens. The rest is in a JSON file beside it, unless the tokens are Llama 3's."""
    ranks, beside = dict(_parse_ranks(content, path)), path.with_name(f"{path.name}.json")
    settings, before = read_settings(beside), []
    listed = config.settings.get("added_tokens_decoder") or {}
    specials = settings.get("special_tokens") or {token["content"]: int(index) for index, token in listed.items()}
    if not settings and hashlib.sha256(" ".join(ranks).encode()).hexdigest() == _LLAMA3_DIGEST:
        if not specials:
            names = [*_LLAMA3_SPECIALS.split(), *(f"reserved_special_token_{number}" for number in range(2, 246))]
            specials = number_tokens([f"<|{name}|>" for name in names], len(ranks))
            progress.note(f"{path} has Llama 3's tokens, so it gets that pattern, and Llama 3.2's special tokens")
        settings, before = {"pat_str": LLAMA3}, [name for name in specials if name == "<|begin_of_text|>"]
    is_numbered = isinstance(specials, dict) and all(type(index) is int for index in specials.values())
    if not isinstance(settings.get("pat_str"), str) or not is_numbered:
        raise TokenmillError(
            f"{path} is a tiktoken rank file, which holds no pattern or special tokens; supply them in {beside}, as "
            '{"pat_str": "...", "special_tokens": {"<|endoftext|>": 50256}}'
        )
    if len({*ranks.values(), *specials.values()}) < len(ranks) + len(specials) or ranks.keys() & specials.keys():
        raise TokenmillError(f"{path} and its special tokens use an id or a token twice; give each its own")
    if settings["pat_str"] not in (*MATCH_ALL_TEXT, WHOLE_TEXT):
        progress.note(f"as in tiktoken, any text that the pat_str of {beside} does not match gets no tokens")
    return _build_spec(ranks, specials, settings["pat_str"], before).to_json(), _assign_roles(config, specials)


def is_tekken(raw: object) -> bool:
    return isinstance(raw, dict) and isinstance(raw.get("vocab"), list) and isinstance(raw.get("config"), dict)


def convert_tekken(raw: Json, config: Config, path: Path) -> tuple[Json, Config]:
    """The special tokens take the first ids. The file lists more tokens than the model uses."""
    try:
        size, first = raw["config"]["default_vocab_size"], raw["config"]["default_num_special_tokens"]
        names = [token["token_str"] for token in raw.get("special_tokens") or []] or _OLD_TEKKEN_SPECIALS.split()
        specials = number_tokens(names + [f"<SPECIAL_{index}>" for index in range(len(names), first)])
        ranks = {_decode_token(token["token_bytes"]): first + token["rank"] for token in raw["vocab"][: size - first]}
        if len(specials | ranks) != size:
            raise ValueError(f"it has not {size:,} distinct tokens")
        spec = _build_spec(ranks, specials, raw["config"]["pattern"], ["<s>"])
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TokenmillError(f"{path} is a damaged tekken.json ({cause}); download it again") from error
    return spec.to_json(), _assign_roles(config, specials)


def _assign_roles(config: Config, specials: dict[str, int]) -> Config:
    """These files leave it to the code that reads them to say which token plays which role."""
    roles = {role: name for role, names in _ROLES.items() for name in names if name in specials}
    return Config(roles | config.settings)


def _decode_token(encoded: str | bytes) -> str:
    """As in tiktoken, padding alone is the empty token, which no text gives. Whisper's file ends with one."""
    return base64.b64decode(encoded, validate=encoded not in (b"=", b"==")).decode("latin-1").translate(_TO_BYTE_LEVEL)


def _parse_ranks(content: bytes, path: Path) -> Iterator[tuple[str, int]]:
    for number, line in enumerate(content.splitlines(), 1):
        if line:
            try:
                token, rank = line.split()
                yield _decode_token(token), int(rank)
            except ValueError as error:
                raise TokenmillError(
                    f"{path}, line {number}, is not a token in base64 and a rank; repair it"
                ) from error


def _build_spec(ranks: dict[str, int], specials: dict[str, int], pattern: str, before: list[str]) -> Spec:
    """The special tokens go inside the model, where ids may have gaps."""
    merges = [merge for token in sorted(ranks, key=ranks.__getitem__) if (merge := _find_last_merge(token, ranks))]
    model = Bpe(vocab=ranks | specials, merges=merges, ignore_merges=True)
    spec = build_byte_level(model, [pattern], *[Template.surround(before, [], specials)] * bool(before))
    if pattern not in MATCH_ALL_TEXT:  # tiktoken drops what its pattern does not match.
        splitters = [Split(Regex(_translate_pattern(pattern)), "Removed", True)] * (pattern != WHOLE_TEXT)
        spec = replace(spec, pre_tokenizer=chain("pretokenizers", *splitters, ByteLevel(use_regex=False)))
    return spec.with_added(map(AddedToken, specials))


def _find_last_merge(token: str, ranks: dict[str, int]) -> list[str] | None:
    """The pair that tiktoken makes `token` from.

    tiktoken joins the neighbours that spell the token of lowest rank. Wherever that makes a token, it does so by the
    same steps as in the token's own text. So listing only the last step of each token gives the same ids.
    """
    cuts = [cut for cut in range(1, len(token)) if token[:cut] in ranks and token[cut:] in ranks]
    if len(cuts) < 2:
        return [token[: cuts[0]], token[cuts[0] :]] if cuts else None
    parts, never = list(token), float("inf")
    joined = [ranks.get(token[at : at + 2], never) for at in range(len(token) - 1)]
    while len(parts) > 2 and (best := min(joined)) < never:
        at = joined.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
        del joined[at]
        if at:
            joined[at - 1] = ranks.get(parts[at - 1] + parts[at], never)
        if at < len(joined):
            joined[at] = ranks.get(parts[at] + parts[at + 1], never)
    return parts if len(parts) == 2 else None


def _translate_pattern(pattern: str) -> str:
    r"""In tiktoken, `\d{1,3}+` is possessive, and `^` and `$` are the ends of the text. Not so in `tokenizers`."""
    ends = {"^": r"\A", "$": r"\z"}
    return _DIALECT.sub(lambda found: f"(?>{found[1]})" if found[1] else ends.get(found[0], found[0]), pattern)
