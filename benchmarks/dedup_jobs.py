"""The peers of deduplicating, on all cores. Each leaves the file and row of what it removes in `removed.json`."""

import json
import os
import struct
from multiprocessing import get_context
from pathlib import Path

from benchmarks.peers import OUT, batches_of, run_job

CORES = len(os.sched_getaffinity(0))


def minhash_datatrove(folder: str, pattern: str) -> None:
    """Its defaults: word 5-grams, in 14 bands of 8. The stage that would write a filtered copy is left out."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import MinhashDedupBuckets, MinhashDedupCluster, MinhashDedupSignature
    from datatrove.pipeline.dedup.minhash import MinhashConfig
    from datatrove.pipeline.readers import JsonlReader

    files, out = sorted(Path(folder).glob(pattern)), OUT.absolute()
    stages = [
        ([JsonlReader(folder, glob_pattern=pattern), MinhashDedupSignature(f"{out}/signatures")], len(files)),
        ([MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], MinhashConfig().num_buckets),
        ([MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
    ]
    for number, (pipeline, tasks) in enumerate(stages):
        LocalPipelineExecutor(pipeline, tasks, min(CORES, tasks), f"{out}/logs/{number}", start_method="fork").run()
    lists = {files[int(path.stem)].name: path.read_bytes() for path in out.glob("remove/*.remove")}
    _report([(name, row) for name, rows in lists.items() for (row,) in struct.iter_unpack("<I", rows)])


def minhash_rensa(folder: str, threshold: str) -> None:
    """Full MinHash of word 5-grams, with a process for each core. With its default bands it finds half as many."""
    os.environ["RAYON_NUM_THREADS"] = "1"
    from rensa import RMinHashDeduplicator

    files, removed = sorted(Path(folder).iterdir()), []
    deduplicator = RMinHashDeduplicator(threshold=float(threshold), num_perm=128, use_lsh=True, num_bands=16)
    with get_context("fork").Pool(CORES) as pool:
        for file, signatures in zip(files, pool.imap(_sign, files), strict=True):
            kept = deduplicator.add_pairs((f"{file.name} {row}", each) for row, each in enumerate(signatures))
            removed += [(file.name, row) for row, is_kept in enumerate(kept) if not is_kept]
    _report(removed)


def _sign(file: Path) -> list:
    from rensa import RMinHash

    def shingle(text: str) -> list[str]:
        words = text.split()
        return list(map(" ".join, zip(words, words[1:], words[2:], words[3:], words[4:], strict=False))) or [text]

    batches = (RMinHash.from_token_sets(list(map(shingle, texts)), 128, 42) for texts in batches_of(file))
    return [signature for batch in batches for signature in batch]


def _report(removed: list[tuple[str, int]]) -> None:
    (OUT / "removed.json").write_text(json.dumps(removed))


if __name__ == "__main__":
    run_job(globals())
