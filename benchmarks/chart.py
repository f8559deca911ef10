"""Draws the README's chart from saved results. Usage: python -m benchmarks.chart RESULTS.json CHART.svg"""

import json
import sys
from html import escape
from pathlib import Path

# The label of each pair of bars, and the row and the place of its result.
HEADLINES = {
    "Train Llama-3-style BPE, code": ("models-train", 0),
    "Train GPT-2-style BPE, code": ("train-gpt2-code", 0),
    "Train Mistral-style BPE, prose": ("train-mistral", 0),
    "Train Unigram, prose": ("train-unigram", 0),
    "Tokenize code, Llama 3": ("tokenize-llama3", 3),
    "Tokenize code, Tekken": ("tokenize-tekken", 3),
    "Tokenize code, Mistral": ("tokenize-mistral", 0),
    "Tokenize code, GPT-2": ("tokenize-gpt2", 0),
}
WIDTH, TOP, ROW_HEIGHT = 840, 66, 44
BARS_LEFT, BARS_WIDTH, BAR_HEIGHT = 250, 340, 14
INK, MUTED, OURS, THEIRS = "#1b1f27", "#5d6675", "#1f77d0", "#b4bcc8"


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(content)}</text>'


def bars(y: int, label: str, ours: dict, peer: dict) -> list[str]:
    """Each pair has its own scale, on which the slower of the two fills the width."""
    parts = [text(20, y + 19, label)]
    for place, (run, colour) in enumerate([(ours, OURS), (peer, THEIRS)]):
        width = BARS_WIDTH * run["seconds"] / max(ours["seconds"], peer["seconds"])
        top, time = y + place * (BAR_HEIGHT + 2), f"{'over ' * run['stopped']}{run['seconds']:.1f} s"
        parts += [f'<rect x="{BARS_LEFT}" y="{top}" width="{width:.1f}" height="{BAR_HEIGHT}" rx="2" fill="{colour}"/>']
        parts += [
            text(
                BARS_LEFT + width + 6,
                top + 11,
                f"{run['who'].partition(' (')[0]} {time}",
                f'font-size="12" fill="{MUTED}"',
            )
        ]
    ratio = f"{'>' * peer['stopped']}{peer['seconds'] / ours['seconds']:.1f}×"
    return [
        *parts,
        text(WIDTH - 20, y + 21, ratio, f'text-anchor="end" font-size="18" font-weight="700" fill="{OURS}"'),
    ]


def chart(saved: dict) -> str:
    rows = saved["rows"]
    results = {label: rows[name][at] for label, (name, at) in HEADLINES.items() if at < len(rows.get(name, ()))}
    results = {label: result for label, result in results.items() if result["peer"]}
    height = TOP + len(results) * ROW_HEIGHT + 6
    scale = "" if saved["scale"] == 1 else f", inputs at {saved['scale']:g} of full size"
    setting = (
        f"Whole process, {saved['machine']['cores']} cores{scale}. Shorter is better; each pair has its own scale."
    )
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="system-ui, sans-serif" font-size="13" fill="{INK}">',
        "<title>Seconds taken by tokenmill and by its peers</title>",
        '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
        text(20, 28, "tokenmill beside its peers", 'font-size="17" font-weight="700"'),
        text(20, 47, setting, f'font-size="12" fill="{MUTED}"'),
    ]
    for place, (label, result) in enumerate(results.items()):
        parts += bars(TOP + place * ROW_HEIGHT, label, result["ours"], result["peer"])
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(chart(json.loads(Path(sys.argv[1]).read_text())))
