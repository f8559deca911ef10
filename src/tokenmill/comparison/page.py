"""A comparison as one HTML page, with no script and nothing to fetch."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib import resources
from itertools import islice, zip_longest
from statistics import median_high

from tokenmill.comparison.table import (
    COLUMNS,
    HEALTH_HEADINGS,
    choose_shown_sources,
    format_caption,
    format_cells,
    format_footnotes,
    format_health_cells,
    shorten_names,
)
from tokenmill.progress import format_count, printable
from tokenmill.spec.spec import Spec
from tokenmill.types import Json

SHOWN_PASSAGES = 6
PASSAGE_CHARACTERS = 360
PASSAGE_LINES = 12
SERIES_COLOURS = 6
TOKEN_COLOURS = 5
TOKEN_CHARACTERS = 24

SIGNATURE = '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="tokenmill">\n'

_FINDINGS = (("unreachable", "Unreachable"), ("unused", "Never occur"), ("broken_utf8", "Broken UTF-8"))
_CHARTS = (
    ("bytes_per_token", "Bytes per token", "more is better", ".2f"),
    ("tokens_per_word", "Tokens per word", "fewer is better", ".2f"),
    ("vocabulary_used", "Vocabulary used", "ids that occur", ".0%"),
)


@dataclass
class Span:
    """A span of text and its tokens: several if a character was split, and none if the text was dropped."""

    text: str
    tokens: list[tuple[int, str]]
    unknown: bool = False


class Cutter:
    """Finds where a tokenizer cuts a passage. It asks the library, since tokenmill's encoders do not track offsets."""

    def __init__(self, spec: Spec) -> None:
        self._library = replace(spec, post_processor=None).in_library()  # It would trim spaces off the offsets.
        self._library.encode_special_tokens = True
        self._unknown = spec.model.unknown_ids

    def cut(self, passage: str) -> list[Span]:
        """Spans that spell `passage` exactly."""
        encoding = self._library.encode(passage, add_special_tokens=False)
        spans: list[Span] = []
        covered = 0
        for token, piece, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if start > covered:
                spans.append(Span(passage[covered:start], []))
                covered = start
            if start == covered or not spans:
                spans.append(Span("", []))
            spans[-1].text += passage[covered:end]
            spans[-1].tokens.append((token, piece))
            spans[-1].unknown |= token in self._unknown
            covered = max(covered, end)
        return spans + [Span(passage[covered:], [])] * (covered < len(passage))


def render_page(summary: Json, specs: Sequence[Spec], passages: dict[str, list[str]]) -> str:
    """The page for a comparison's `summary`. `specs` are its tokenizers, and `passages` some text of each source."""
    short = shorten_names(summary)
    total, sources = (
        _rename(summary["total"], short),
        [_rename(source, short) for source in choose_shown_sources(summary)],
    )
    passages = {short[name]: texts for name, texts in passages.items()}
    names = [row["name"] for row in total["tokenizers"]]
    chosen = list(_choose_passages(sources, passages))
    cuts = zip(*(list(map(Cutter(spec).cut, [text for _, text in chosen])) for spec in specs), strict=True)
    examples = "".join(_render_examples(number, each, short) for number, each in enumerate(summary["tokenizers"]))
    return f"""{SIGNATURE}<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Tokenizer comparison</title>
<style>
{resources.files("tokenmill.comparison").joinpath("page.css").read_text()}</style>
<main>
<h1>Tokenizer comparison</h1>
<p class="muted">{format_caption(total)}. {_render_verdict(total)}</p>
<div class="grid">{"".join(_render_card(number, row) for number, row in enumerate(total["tokenizers"]))}</div>
<h2>By source</h2>
<p class="muted">{" &emsp; ".join(_render_series(number, name) for number, name in enumerate(names))}</p>
<div class="grid">{"".join(_render_chart(sources, *chart) for chart in _CHARTS)}</div>
<h2>All figures</h2>
<div class="panel wide">{_render_table(sources)}</div>
<p class="muted">{escape(" ".join(format_footnotes(summary)))} A word is a run of text between white space.</p>
<h2>Vocabularies</h2>
<div class="panel wide">{_render_health_table(summary["tokenizers"], short)}</div>
<div class="grid">{examples}</div>
<h2>Sample passages</h2>
<p class="muted key">Each colour is <span class="t0">one</span><span class="t1"> token</span>; point at it for its id.
Marked are <span class="t2 split">several tokens that share a character</span>,
<span class="unknown">unknown text</span> and <span class="dropped">text with no token</span>.</p>
{"".join(_render_side_by_side(source, names, cut) for (source, _), cut in zip(chosen, cuts, strict=True))}
</main>
</html>
"""


def _rename(source: Json, short: dict[str, str]) -> Json:
    rows = [row | {"name": short[row["name"]]} for row in source["tokenizers"]]
    return source | {"name": short.get(source["name"], source["name"]), "tokenizers": rows}


def _render_name(name: str) -> str:
    return f"<bdi>{escape(printable(name))}</bdi>"


def _render_series(number: int, name: str) -> str:
    return f'<i class="dot s{number % SERIES_COLOURS}"></i>{_render_name(name)}'


def _render_verdict(total: Json) -> str:
    best = min(total["tokenizers"], key=lambda row: row["tokens"])
    tied = sum(row["tokens"] == best["tokens"] for row in total["tokenizers"]) > 1
    if tied or len(total["tokenizers"]) == 1:
        return ""
    lossy = best["unknown_rate"] or best["dropped_characters"] or best["round_trip_failures"]
    return (
        f"<b>{_render_name(best['name'])}</b> needs the fewest tokens{', but loses some of the text' if lossy else ''}."
    )


def _render_card(number: int, row: Json) -> str:
    saved = row["tokens_saved"] or 0
    change = f"{abs(saved):.1%} {'more' if saved < 0 else 'fewer'} than the first" if number else "the baseline"
    return (
        f'<div class="panel"><h3>{_render_series(number, row["name"])}</h3><p class="big">{row["tokens"]:,} '
        f'<small>tokens</small></p><p class="muted">{change}<br>vocabulary of {row["vocab_size"]:,}</p></div>'
    )


def _render_chart(sources: list[Json], key: str, title: str, hint: str, form: str) -> str:
    longest = max(row[key] or 0 for source in sources for row in source["tokenizers"]) or 1
    parts = [f'<figure class="panel"><h3>{title} <small>{hint}</small></h3>']
    for source in sources:
        parts.append(f"<h4>{_render_name(source['name'])}</h4>")
        for number, row in enumerate(source["tokenizers"]):
            value = row[key] or 0
            parts.append(
                f'<div class="bar" title="{escape(printable(row["name"]))}">'
                f'<i class="s{number % SERIES_COLOURS}" style="width:{85 * value / longest:.1f}%"></i>'
                f"{value:{form}}</div>"
            )
    return "".join(parts) + "</figure>"


def _render_table(sources: list[Json]) -> str:
    headings = "".join(f"<th>{heading.strip()}</th>" for _, heading, _ in COLUMNS)
    parts = [f"<table><thead><tr><th>tokenizer</th>{headings}</tr></thead>"]
    for source in sources:
        title = f"{_render_name(source['name'])} <small>{format_caption(source)}</small>"
        parts.append(f'<tbody><tr><th colspan="{len(COLUMNS) + 1}">{title}</th></tr>')
        for number, row in enumerate(source["tokenizers"]):
            figures = "".join(f"<td>{escape(cell)}</td>" for cell in format_cells(source, row))
            parts.append(f"<tr><td>{_render_series(number, row['name'])}</td>{figures}</tr>")
        parts.append("</tbody>")
    return "".join(parts) + "</table>"


def _render_health_table(vocabularies: list[Json], short: dict[str, str]) -> str:
    headings = "".join(f"<th>{heading.strip()}</th>" for heading in HEALTH_HEADINGS)
    parts = [f"<table><thead><tr><th>tokenizer</th>{headings}</tr></thead><tbody>"]
    for number, each in enumerate(vocabularies):
        figures = "".join(f"<td>{escape(cell)}</td>" for cell in format_health_cells(each, short))
        parts.append(f"<tr><td>{_render_series(number, short[each['name']])}</td>{figures}</tr>")
    return "".join(parts) + "</tbody></table>"


def _render_examples(number: int, vocabulary: Json, short: dict[str, str]) -> str:
    lists = {title: (vocabulary[key] or {}).get("examples") for key, title in _FINDINGS} | {
        "Longest": vocabulary["longest"]
    }
    parts = [f'<div class="panel"><h3>{_render_series(number, short[vocabulary["name"]])}</h3>']
    for title, tokens in lists.items():
        if tokens:
            shown = (
                f'<span class="t{place % TOKEN_COLOURS}" title="{token["id"]}">'
                f"{_render_name(_truncate(token['text']))}</span>"
                for place, token in enumerate(tokens)
            )
            parts.append(f'<h4>{title}</h4><p class="key">{" ".join(shown)}</p>')
    return "".join(parts) + "</div>"


def _truncate(text: str) -> str:
    return text[:TOKEN_CHARACTERS] + "…" * (len(text) > TOKEN_CHARACTERS)


def _choose_passages(sources: list[Json], passages: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    """From each source in turn. Typical passages come first, going by how many different characters they have."""

    def best_of(name: str) -> list[tuple[str, str]]:
        starts = ["\n".join(text[:PASSAGE_CHARACTERS].split("\n")[:PASSAGE_LINES]) for text in passages[name]]
        typical = median_high(len(set(text)) for text in starts)
        return [(name, text) for text in sorted(starts, key=lambda text: abs(len(set(text)) - typical))]

    names = [source["name"] for source in sources if source["name"] in passages] or list(passages)
    return islice((pair for pairs in zip_longest(*map(best_of, names)) for pair in pairs if pair), SHOWN_PASSAGES)


def _render_side_by_side(source: str, names: list[str], cuts: Sequence[list[Span]]) -> str:
    panels = []
    for number, (name, spans) in enumerate(zip(names, cuts, strict=True)):
        tokens = format_count(sum(len(span.tokens) for span in spans), "token")
        heading = f"{_render_series(number, name)} <small>{tokens}</small>"
        coloured = "".join(_render_span(place, span) for place, span in enumerate(spans))
        panels.append(f'<div class="panel"><h3>{heading}</h3><div class="passage" dir="auto">{coloured}</div></div>')
    return f'<h4>{_render_name(source)}</h4><div class="grid">{"".join(panels)}</div>\n'


def _render_span(place: int, span: Span) -> str:
    kind = f"t{place % TOKEN_COLOURS}" + " split" * (len(span.tokens) > 1)
    if span.unknown:
        kind = "unknown"
    elif not span.tokens:
        kind = "blank" if span.text.isspace() else "dropped"  # A word marker may stand for white space.
    tokens = "\n".join(f"{token}: {printable(piece)}" for token, piece in span.tokens)
    return f'<span class="{kind}" title="{escape(tokens)}">{"".join(map(_escape_controls, span.text))}</span>'


def _escape_controls(character: str) -> str:
    """Controls are escaped, so that they can neither hide nor reorder the text round them."""
    if character == "\n":
        return '<i class="newline"></i>\n'
    if character != "\t" and unicodedata.category(character) in ("Cc", "Cf", "Zl", "Zp"):
        return f"<small>{ascii(character)[1:-1]}</small>"
    return escape(character)
