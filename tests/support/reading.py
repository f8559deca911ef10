"""Reading a whole corpus into a list, while checking all that batches and shards promise."""

import pickle

from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.execution.resources import SHARD_BYTES
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import PADDING


def read_with_statistics(source, batch_bytes=4096, shard_bytes=SHARD_BYTES, **reading):
    documents, statistics = [], Statistics()
    for shard in shards_of(as_corpus(source, **reading), shard_bytes):
        shard = pickle.loads(pickle.dumps(shard)) if shard.portable else shard
        source_bytes, is_open = 0, False
        for chunk in (chunk for piece in shard.pieces() for chunk in piece.chunks(batch_bytes)):
            batch = chunk.parse()
            strings, texts = batch.documents, batch.documents.to_list()
            assert len(strings.text) >= strings.size + PADDING and strings.offsets[0] == 0
            assert all(array.flags.writeable and array.flags.c_contiguous for array in (strings.text, strings.offsets))
            assert strings.size <= 6 * batch_bytes + 8
            assert batch.continued == is_open
            if batch.continued or batch.continues:
                assert batch is chunk and len(texts) == 1 and texts[0]
            if batch.continued:
                documents[-1] += texts[0]
            else:
                documents += texts
            source_bytes, is_open, statistics = (
                source_bytes + batch.source_bytes,
                batch.continues,
                statistics + batch.statistics,
            )
        assert not is_open and shard.size in (None, source_bytes)
    assert statistics.documents == len(documents)
    return documents, statistics


def read(source, batch_bytes=4096, shard_bytes=SHARD_BYTES, **reading):
    return read_with_statistics(source, batch_bytes, shard_bytes, **reading)[0]


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder
