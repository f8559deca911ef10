"""Token stores with chosen contents, and a small tokenizer that the `tokenizers` library trains."""

import hashlib
import random
from collections import namedtuple
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from support.text import stdlib_documents

from tokenmill.dataset.tokens import Tokens
from tokenmill.execution.resources import Resources
from tokenmill.files.folders import folder_at
from tokenmill.store.inputs import Input
from tokenmill.store.manifest import StoreSettings, digest
from tokenmill.store.output import OutputFolder
from tokenmill.store.reader import Stream
from tokenmill.store.statistics import sum_shards
from tokenmill.store.writer import Checkpoint, ShardWriter, StoreWriter

PAD = 0
EOS = "<eos>"

PartLimits = namedtuple("PartLimits", ["tokens", "documents"])


def numbered(lengths):
    """Documents in which every id is different, and none is `PAD`."""
    return [ids.tolist() for ids in np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))[:-1]]


def make_store(
    path,
    documents,
    *,
    vocab_size=65_536,
    limits=None,
    shard_documents=10**9,
    tokenizer=b"{}",
    masks=None,
    chat=None,
    hashes=None,
    **sizes,
):
    """Without `hashes`, it splits by position, as stores 1 and 2 do."""
    sizes |= {"part_tokens": limits.tokens, "part_documents": limits.documents} if limits else {}
    files = {"tokenizer.json": tokenizer}
    name = digest(repr(documents).encode())
    settings = StoreSettings(name, {name: digest(files[name]) for name in files}, [], [], False, vocab_size, PAD, chat)
    output, inputs = (
        OutputFolder(folder_at(path), settings, True),
        [Input(None, None, name, "{}", *[len(documents)] * 2)],
    )
    columns = {"ids": Stream([np.fromiter(chain(*documents), settings.dtype)])}
    columns |= {"mask": Stream([np.fromiter(chain(*masks), np.uint8)])} if chat else {}
    columns |= {} if hashes is None else {"hash": Stream([np.array(hashes, np.uint64)])}
    shards = [documents[first : first + shard_documents] for first in range(0, len(documents), shard_documents)]
    output.prepare(files, inputs)
    checkpoints = output.resume(len(shards))
    with StoreWriter(output.folder, output.job, settings.dtype, Resources(1, 1 << 30, **sizes)) as store:
        for number, shard in enumerate(shards):
            writer, rows = ShardWriter(store, number, checkpoints[number]), Stream([np.arange(len(shard))])
            writer.add(np.array(list(map(len, shard)), np.int64), columns | {"row": rows}, {})
            writer.end(Checkpoint(read={"documents": len(shard), "bytes": 0, "empty": shard.count([]), "skipped": 0}))
    output.finish(checkpoints, sum_shards(checkpoints, replace(settings, chat=None)), inputs, None)
    return Tokens.open(path)


def files_in(folder):
    """A digest of every file, hidden ones too, by name."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@cache
def small_tokenizer():
    """Byte-level BPE of 500 tokens, with `EOS` at id 0."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(stdlib_documents(50_000), trainer)
    tokenizer.encode_special_tokens = True
    return tokenizer


def expected_ids(documents):
    return [[*small_tokenizer().encode(text).ids, 0] if text else [] for text in documents]


def sample_documents(count=70):
    """Some are empty, some spell a special token, and one is many small batches long."""
    rng, text = random.Random(count), stdlib_documents(50_000)[0] + " é中😀"
    documents = [text[-rng.randrange(1, 900) :][: rng.choice([0, 9, 300, 900])] for _ in range(count)]
    documents[count // 2] = f"{text} {EOS} "[-3000:] * 3
    return [document + EOS * (number % 3 == 1) for number, document in enumerate(documents)]


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    small_tokenizer().save(str(path))
    return path
