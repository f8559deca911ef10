"""A comparison as rows of text, which the terminal and the page both show."""

import os
from collections.abc import Sequence
from itertools import islice

from tokenmill.progress import align_rows, format_count, format_size, printable
from tokenmill.types import Json

SHOWN_SOURCES = 12
NAME_CHARACTERS = 40

HEALTH_HEADINGS = (
    "\nGini",
    "worst\nsource",
    "its bytes\nper token",
    "tokens\nunreachable",
    "never\noccur",
    "broken\nUTF-8",
    "longest,\nin bytes",
)

# The key in the summary, its heading on two lines, and its format.
COLUMNS = (
    ("tokens", "\ntokens", ",d"),
    ("tokens_saved", "tokens\nsaved", "+.1%"),
    ("bytes_per_token", "bytes\nper token", ".3f"),
    ("tokens_per_word", "tokens\nper word", ".3f"),
    ("unknown_rate", "\nunknown", ".2%"),
    ("dropped_characters", "dropped\ncharacters", ",d"),
    ("byte_fallback_rate", "byte\nfallback", ".2%"),
    ("vocabulary_used", "vocabulary\nused", ".1%"),
    ("round_trip_failures", "round-trip\nfailures", ",d"),
)


def shorten_names(summary: Json) -> dict[str, str]:
    """What to show for the name of each tokenizer and source. The summary itself keeps the whole names."""
    return _shorten_paths([at["name"] for at in summary["sources"]]) | _shorten_paths(
        [at["name"] for at in summary["tokenizers"]]
    )


def _shorten_paths(names: list[str]) -> dict[str, str]:
    """A long path keeps as many of its last parts as fit, and more if those do not tell it from the others."""
    limit = NAME_CHARACTERS
    while len(set((short := {name: _take_end(name, limit) for name in names}).values())) < len(short):
        limit += NAME_CHARACTERS // 4
    return short


def _take_end(name: str, limit: int) -> str:
    if len(name) <= limit or os.sep not in (path := name.rstrip(os.sep)):
        return name
    cut = path.find(os.sep, max(len(path) - limit + 1, 0))
    return f"…{path[cut if cut >= 0 else path.rfind(os.sep) :]}"


def choose_shown_sources(summary: Json) -> list[Json]:
    """The largest sources, in their order, after the total if there are several."""
    sources: list[Json] = summary["sources"]
    if len(sources) == 1:
        return sources
    largest = sorted(range(len(sources)), key=lambda index: -sources[index]["bytes"])[:SHOWN_SOURCES]
    return [summary["total"], *(sources[index] for index in sorted(largest))]


def format_caption(source: Json) -> str:
    counts = [format_count(source["documents"], "document")]
    counts += [f"{source[kind]:,} {kind}" for kind in ("filtered", "empty", "skipped") if source.get(kind)]
    return ", ".join([format_size(source["bytes"]), *counts])


def format_cells(source: Json, row: Json) -> list[str]:
    shown = {key: _format_figure(row[key], form) for key, _, form in COLUMNS}
    shown["round_trip_failures"] += f" of {source['sampled_passages']:,}"
    if row is source["tokenizers"][0]:
        shown["tokens_saved"] = "baseline"
    return list(shown.values())


def format_health_cells(vocabulary: Json, names: dict[str, str]) -> list[str]:
    worst, longest = vocabulary["worst_source"], vocabulary["longest"]
    found = (vocabulary[key] and vocabulary[key]["count"] for key in ("unreachable", "unused", "broken_utf8"))
    return [
        _format_figure(vocabulary["gini"], ".3f"),
        printable(names[worst["name"]]) if worst else "-",
        _format_figure(worst and worst["bytes_per_token"], ".3f"),
        *(_format_figure(count, ",d") for count in found),
        _format_figure(longest[0]["bytes"] if longest else None, ",d"),
    ]


def format_footnotes(summary: Json) -> list[str]:
    notes = ["Round trips are tried on a sample of passages. All other figures cover the whole text."]
    if len(summary["sources"]) > SHOWN_SOURCES:
        notes += [f"These are the {SHOWN_SOURCES} largest of {len(summary['sources']):,} sources; --json lists all."]
    return notes


def render_table(summary: Json) -> str:
    """Never wrapped or shortened to fit a width, so that no figure is lost in a log."""
    names = shorten_names(summary)
    groups = {
        f"{printable(names.get(source['name']) or source['name'])}: {format_caption(source)}": [
            [names[row["name"]], *format_cells(source, row)] for row in source["tokenizers"]
        ]
        for source in choose_shown_sources(summary)
    }
    health = [[names[each["name"]], *format_health_cells(each, names)] for each in summary["tokenizers"]]
    lines = _align([heading for _, heading, _ in COLUMNS], groups) + _align(HEALTH_HEADINGS, {"vocabularies": health})
    return "\n".join(lines + format_footnotes(summary))


def _align(headings: Sequence[str], groups: dict[str, list[list[str]]]) -> list[str]:
    """Groups of rows under their titles. A row starts with its name."""
    top = [["", *line] for line in zip(*(heading.split("\n") for heading in headings), strict=True)]
    groups = {title: [[f"  {printable(name)}", *rest] for name, *rest in rows] for title, rows in groups.items()}
    aligned = iter(align_rows([*top, *(row for rows in groups.values() for row in rows)]))
    lines = list(islice(aligned, len(top)))
    for title, rows in groups.items():
        lines += [title, *islice(aligned, len(rows)), ""]
    return lines


def _format_figure(value: float | None, form: str) -> str:
    """A rate that is small but not zero must not read as zero."""
    if value is None:
        return "-"
    return "<0.01%" if form == ".2%" and 0 < value < 0.0001 else format(value, form)
