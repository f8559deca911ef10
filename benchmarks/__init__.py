"""tokenmill beside its peers, on real text. Run it with `make bench`; docs/benchmarks.md gives the method."""
