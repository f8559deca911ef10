"""tokenmill beside its peers, on real text. Run it with `make bench`, or `python -m benchmarks --help`.

Method
- A time is that of a whole process, from start to exit, with warm file caches and all cores. Memory is its peak
  resident size. tokenmill's kernels are already compiled, except in the row that measures compiling.
- A quick job runs up to three times, and its best time counts; that holds for peers as well. Rows share equal runs.
  Where a program is compared with itself, the two jobs take five turns each.
- Peers run from their own packages, through their fastest interface, on the form of input that suits them best
  (see peers.py). tokenmill always parses JSON Lines and writes its result to disk, while encoding peers keep theirs in
  memory or drop it.
- Where the question is which peer is fastest, a peer is stopped once it has clearly lost. Any stopped run is shown as
  "over N s", and a ratio against it as a lower bound.
- Outputs are compared after the clock stops. A row whose output is wrong fails, whatever its time.
"""
