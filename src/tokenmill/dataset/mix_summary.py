"""What each source gives to a mix, in all and in each phase: as a dict, and as a table."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from tokenmill.dataset.block_counts import count_block_tokens
from tokenmill.dataset.blocks import Blocks, has_fim, packing_of
from tokenmill.dataset.schedule import Schedule
from tokenmill.progress import align_rows, format_count, printable
from tokenmill.types import Array, Json

# The key in the summary, its heading, and its format.
COLUMNS = (
    ("items", "items", ",d"),
    ("share", "share", ".1%"),
    ("epochs", "epochs", ",.2f"),
    ("tokens", "tokens", ",d"),
    ("real_tokens", "real", ",d"),
    ("target_tokens", "targets", ",d"),
    ("padding_tokens", "padding", ",d"),
)
FIM_FOOTNOTE = "* Before fill-in-the-middle, whose markers take the place of some padding."


class Summary(Json):
    """A dict that prints as a table."""

    def __repr__(self) -> str:
        return render_summary(self)


def summarize(sources: Mapping[str, Blocks], schedule: Schedule, items: range, *, is_brief: bool = False) -> Json:
    """A brief one does not tell real tokens from padding, and so reads nothing."""
    first = packing_of(next(iter(sources.values())))
    tables = [None if is_brief else count_block_tokens(blocks) for blocks in sources.values()]

    def name_counts(counts: Array) -> Json:
        items, real, targets = counts.tolist()
        details = {"real_tokens": real, "target_tokens": targets, "padding_tokens": items * first.size - real}
        return {"items": items, "tokens": items * first.size, **({} if is_brief else details)}

    def describe(counts: Sequence[Array]) -> Json:
        """From each source's items, real tokens and targets."""
        whole, rows = sum(counts, _make_counts()), {}
        for (name, blocks), some in zip(sources.items(), counts, strict=True):
            shares = {"share": some[0] / max(whole[0], 1), "epochs": some[0] / max(len(blocks), 1)}
            rows[name] = {"blocks": len(blocks), **name_counts(some), **shares}
            rows[name] |= {"before_fim": True} if has_fim(blocks) and not is_brief else {}
        return {**name_counts(whole), "sources": rows}

    phases, totals = [], [_make_counts() for _ in sources]
    for number, some in schedule.split_phases(items).items():
        counts = _count_tokens(schedule, items[some], tables, first.size)
        totals = [total + more for total, more in zip(totals, counts, strict=True)]
        phases.append({"phase": number, "first_item": some.start, "first_token": some.start * first.size})
        phases[-1] |= describe(counts)
    options = {"block_size": first.size, "vocab_size": first.reader.settings.vocab_size, "seed": schedule.seed}
    return {**options, **describe(totals), "phases": phases}


def _make_counts(items: int = 0, real: int = 0, targets: int = 0) -> Array:
    """Of Python's integers, which do not overflow."""
    return np.array([items, real, targets], object)


def _count_tokens(schedule: Schedule, items: range, tables: Sequence[Array | None], size: int) -> list[Array]:
    """Each source's items, real tokens and targets. A whole epoch has every block once, so it needs no shuffling."""
    counts = [_make_counts() for _ in tables]
    if abs(items.step) > 1:
        for source, block, _ in map(schedule.locate, items):
            table = tables[source]
            counts[source] += _make_counts(1, *((size, size) if table is None else table[block].tolist()))
        return counts
    first, last = sorted((items[0], items[-1]))
    for source, (start, stop) in enumerate(zip(schedule.counts(first), schedule.counts(last + 1), strict=True)):
        table, blocks = tables[source], schedule.lengths[source]
        if table is None or start == stop:
            counts[source] += _make_counts(1, size, size) * (stop - start)
            continue
        ends = {start // blocks, (stop - 1) // blocks}
        for epoch in ends:
            positions = range(max(start - epoch * blocks, 0), min(stop - epoch * blocks, blocks))
            runs = (table[run] for run in schedule.block_runs(source, epoch, positions))
            counts[source] += _add_rows([table] if len(positions) == blocks else runs)
        if (between := max(ends) - min(ends) - 1) > 0:
            counts[source] += _add_rows([table]) * between
    return counts


def _add_rows(tables: Iterable[Array]) -> Array:
    return sum((_make_counts(len(rows), *rows.sum(0, np.int64).tolist()) for rows in tables), _make_counts())


def render_summary(summary: Json) -> str:
    """The whole mix, and then each phase if there are several."""
    sizes = f"{format_count(summary['items'], 'block')} of {format_count(summary['block_size'], 'token')}"
    groups = {f"{printable(summary.get('path', 'mix'))}: {sizes}, seed {summary['seed']}": _list_rows(summary)}
    for phase in summary["phases"] if summary["phases"][1:] else []:
        title = f"phase {phase['phase']}, from token {phase['first_token']:,} (item {phase['first_item']:,})"
        groups[title] = _list_rows(phase)
    headings = ["  source", *(heading for _, heading, _ in COLUMNS)]
    aligned, lines = iter(align_rows([headings, *(row for rows in groups.values() for row in rows)])), list[str]()
    for title, rows in groups.items():
        lines += [title, *islice(aligned, len(rows) + (not lines))]  # The headings stand under the first title.
    return "\n".join(lines + [FIM_FOOTNOTE] * any("before_fim" in row for row in summary["sources"].values()))


def _list_rows(counts: Json) -> list[list[str]]:
    named = [(printable(name) + " *" * ("before_fim" in row), row) for name, row in counts["sources"].items()]
    return [
        [f"  {name}", *(format(row[key], form) if key in row else "" for key, _, form in COLUMNS)]
        for name, row in [*named, ("total", counts)]
    ]
