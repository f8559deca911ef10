"""Names a file that is no tokenizer for what it is."""

import codecs
import re

from tokenmill.types import Json

# By how the file starts, with what to do instead if there is more to say than "give a tokenizer".
_KINDS = (
    (rb"\s*\Z", "empty", "download or save it again"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "download the raw file"),
    (rb"#version", "a list of merges", "give the folder that has it and its vocab.json"),
    (rb'(?s).{4}\0{4}\{"', "a model's weights (safetensors)", ""),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint", ""),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh|\xfd7zXZ", "compressed", "unpack it first"),
    (rb"\x80[\x02-\x05]", "a Python pickle, which tokenmill never opens", ""),
    (rb"PAR1", "a Parquet table, such as a corpus or counts", ""),
    (rb"\x93NUMPY", "a NumPy array", ""),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text", "convert it to UTF-8"),
    (rb'\{"[^\n]*\}\r?\n\{"', "JSON Lines, such as a corpus", ""),
)
_GIVE = "give a tokenizer's folder, file or Hub id"


def describe_file(head: bytes, *, has_format: bool) -> str | None:
    """What a file that starts so is, and the way out. None if it may be JSON, or `has_format` of another kind."""
    head = head.removeprefix(codecs.BOM_UTF8)
    for start, kind, remedy in _KINDS:
        if re.match(start, head):
            return f"{kind}; {remedy or _GIVE}"
    if has_format or head.lstrip().startswith((b"{", b"[")):
        return None
    return f"{'binary' if bytes(1) in head else 'text'} in no format of a tokenizer; {_GIVE}"


def describe_json(raw: object) -> str | None:
    """The same for a JSON file that a model's folder has beside its tokenizer."""
    settings: Json = raw if isinstance(raw, dict) and not isinstance(raw.get("model"), dict) else {}
    if settings.keys() & {"tokenizer_class", "added_tokens_decoder", "model_type", "architectures"}:
        return "a configuration, which has no vocabulary; give its folder"
    if "pat_str" in settings:
        return "the settings of a tiktoken rank file; give that file"
    if settings and all(type(index) is int for index in settings.values()):
        return "a bare vocabulary; name it vocab.json, and give the folder that has it and its merges.txt"
    return None
