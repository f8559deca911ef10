"""The formats that a token store can be exported to, and what each can hold."""

from typing import NamedTuple


class Format(NamedTuple):
    module: str  # In this package. It has `write_documents`, `write_blocks` or both, which give a split's summary.
    documents: bool = True  # It can hold whole documents, of which the trainer makes its own blocks.
    blocks: bool = False
    masks: bool = False
    splits_at_eos: bool = False  # The trainer takes each EOS, and nothing else, for the end of a document.
    keeps_order: bool = False  # The trainer does not shuffle.
    names_tokenizer: bool = False
    text: bool = False  # It holds the text, not the ids.
    max_vocab_size: int | None = None


FORMATS = {
    "arrow": Format("arrow", blocks=True, masks=True),
    "megatron": Format("megatron", splits_at_eos=True),
    "megatron-bridge": Format("megatron_bridge", documents=False, blocks=True, masks=True),
    "olmo": Format("olmo", masks=True, splits_at_eos=True),
    "nanotron": Format("nanotron", splits_at_eos=True, keeps_order=True, names_tokenizer=True),
    "llmc": Format("llmc"),
    "nanogpt": Format("nanogpt", max_vocab_size=1 << 16),
    "jsonl": Format("text", text=True),
    "parquet": Format("text", text=True),
}
