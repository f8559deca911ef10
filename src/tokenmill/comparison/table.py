"""A comparison as rows of text, which the terminal and the page both show."""

from rich.cells import cell_len

from tokenmill.progress import format_size
from tokenmill.terminal import printable
from tokenmill.types import Json

SHOWN_SOURCES = 12

# The key in the summary, its heading on two lines, and its format.
COLUMNS = (
    ("tokens", "\ntokens", ",d"),
    ("tokens_saved", "tokens\nsaved", "+.1%"),
    ("bytes_per_token", "bytes\nper token", ".3f"),
    ("tokens_per_word", "tokens\nper word", ".3f"),
    ("unknown_rate", "\nunknown", ".2%"),
    ("byte_fallback_rate", "byte\nfallback", ".2%"),
    ("vocabulary_used", "vocabulary\nused", ".1%"),
    ("round_trip_failures", "round-trip\nfailures", ",d"),
)


def shown_sources(summary: Json) -> list[Json]:
    """The largest sources, in their order, after the total if there are several."""
    sources: list[Json] = summary["sources"]
    if len(sources) == 1:
        return sources
    largest = sorted(range(len(sources)), key=lambda index: -sources[index]["bytes"])[:SHOWN_SOURCES]
    return [summary["total"], *(sources[index] for index in sorted(largest))]


def caption(source: Json) -> str:
    counts = [f"{source['documents']:,} document{'s' * (source['documents'] != 1)}"]
    counts += [f"{source[kind]:,} {kind}" for kind in ("empty", "skipped") if source[kind]]
    return ", ".join([format_size(source["bytes"]), *counts])


def cells(source: Json, row: Json) -> list[str]:
    shown = {key: _figure(row[key], form) for key, _, form in COLUMNS}
    shown["round_trip_failures"] += f" of {source['sampled_passages']:,}"
    if row is source["tokenizers"][0]:
        shown["tokens_saved"] = "baseline"
    return list(shown.values())


def footnotes(summary: Json) -> list[str]:
    notes = ["Round trips are tried on a sample of passages. All other figures cover the whole text."]
    if len(summary["sources"]) > SHOWN_SOURCES:
        notes += [f"These are the {SHOWN_SOURCES} largest of {len(summary['sources']):,} sources; --json lists all."]
    return notes


def render_table(summary: Json) -> str:
    """Never wrapped or shortened to fit a width, so that no figure is lost in a log."""
    headings = [["", *line] for line in zip(*(heading.split("\n") for _, heading, _ in COLUMNS), strict=True)]
    groups = [
        (source, [[f"  {printable(row['name'])}", *cells(source, row)] for row in source["tokenizers"]])
        for source in shown_sources(summary)
    ]
    columns = zip(*headings, *(row for _, rows in groups for row in rows), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]

    def aligned(row: list[str]) -> str:
        name = row[0] + " " * (widths[0] - cell_len(row[0]))
        return "  ".join([name, *map(str.rjust, row[1:], widths[1:])])

    lines = [*map(aligned, headings)]
    for source, rows in groups:
        lines += [f"{printable(source['name'])}: {caption(source)}", *map(aligned, rows), ""]
    return "\n".join(lines + footnotes(summary))


def _figure(value: float | None, form: str) -> str:
    """A rate that is small but not zero must not read as zero."""
    if value is None:
        return "-"
    return "<0.01%" if form == ".2%" and 0 < value < 0.0001 else format(value, form)
