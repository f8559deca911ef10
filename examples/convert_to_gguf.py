"""Runs llama.cpp's converter with a vocabulary that tokenmill exported, in place of the one that it would work out.

    tokenmill export model/ --to gguf -o vocabulary.gguf
    python convert_to_gguf.py llama.cpp/ vocabulary.gguf model/ --outfile model.gguf

All arguments after the second go to the converter. Run this where the converter runs; it does not need tokenmill.
"""

import json
import sys
from pathlib import Path

if len(sys.argv) < 4:
    sys.exit(__doc__)
llama_cpp, vocabulary = map(Path, sys.argv[1:3])
sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
del sys.argv[1:3]

import convert_hf_to_gguf as converter  # noqa: E402
import gguf  # noqa: E402


def require_own(folder: Path, tokens: list[str]) -> None:
    """Another tokenizer's vocabulary would convert just as well, and give a model that prints nonsense."""
    if not (folder / "tokenizer.json").exists():
        sys.exit(f"{folder} has no tokenizer.json to check {vocabulary} against; save the model's tokenizer there")
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    own, added = saved["model"]["vocab"], {token["id"] for token in saved["added_tokens"]}
    ids = own if isinstance(own, dict) else {token: at for at, (token, _) in enumerate(own)}
    if saved["model"]["type"] == "WordPiece":  # GGUF marks the start of a word, and not its rest.
        ids = {token[2:] if token.startswith("##") and token[2:] else "▁" + token: at for token, at in ids.items()}
    size = max([*ids.values(), *added]) + 1
    spelled = {at: token for token, at in ids.items() if token and "\0" not in token}  # The export renames others.
    if len(tokens) != size or any(tokens[at] != spelled[at] for at in spelled.keys() - added):
        sys.exit(f"{vocabulary} is not the vocabulary of {folder}; export that folder's tokenizer")


def set_vocab(model) -> None:
    """Copies the vocabulary's keys. A model with more rows than tokens gets an unused token for each."""
    fields = {name: field for name, field in gguf.GGUFReader(vocabulary).fields.items() if "tokenizer." in name}
    values = {name: field.contents() for name, field in fields.items()}
    keys, size = gguf.Keys.Tokenizer, len(values[gguf.Keys.Tokenizer.LIST])
    rows = model.hparams.get("vocab_size", size)
    require_own(model.dir_model, values[keys.LIST])
    if rows < size:
        sys.exit(f"{vocabulary} has {size} tokens, and the model only {rows} rows; run tokenmill.transplant first")
    for index in range(size, rows):
        values[keys.LIST].append(f"[PAD{index}]")
        values[keys.TOKEN_TYPE].append(gguf.TokenType.UNUSED)
        values.get(keys.SCORES, []).append(-10000.0)
    for name, field in fields.items():
        model.gguf_writer.add_key_value(name, values[name], field.types[0], sub_type=field.types[-1])
    if "type_vocab_size" in model.hparams:  # BERT's segments, which the converter counts with the vocabulary.
        model.gguf_writer.add_token_type_count(model.hparams["type_vocab_size"])


def init(model, *arguments, original=converter.ModelBase.__init__, **options) -> None:
    original(model, *arguments, **options)
    model.set_vocab = lambda: set_vocab(model)


converter.ModelBase.__init__ = init
converter.main()
