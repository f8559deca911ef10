"""Draws the README's chart from saved results. Usage: python -m benchmarks.chart RESULTS.json CHART.svg"""

import json
import sys
from html import escape
from pathlib import Path

# The first result of each of these rows, and its label.
HEADLINES = {
    "train-gpt2-code": "Train GPT-2-style BPE, code",
    "train-mistral": "Train Mistral-style BPE, prose",
    "train-unigram": "Train Unigram, 20 MB of prose",
    "train-wordpiece": "Train WordPiece, prose",
    "tokenize-code-gpt2": "Tokenize code, GPT-2",
    "tokenize-code-mistral": "Tokenize code, Mistral",
    "tokenize-code-t5": "Tokenize code, T5",
    "tokenize-code-bert": "Tokenize code, BERT",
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
        parts += [text(BARS_LEFT + width + 6, top + 11, f"{run['who']} {time}", f'font-size="12" fill="{MUTED}"')]
    ratio = f"{'>' * peer['stopped']}{peer['seconds'] / ours['seconds']:.1f}×"
    return [
        *parts,
        text(WIDTH - 20, y + 21, ratio, f'text-anchor="end" font-size="18" font-weight="700" fill="{OURS}"'),
    ]


def chart(saved: dict) -> str:
    results = {label: saved["rows"][name][0] for name, label in HEADLINES.items() if name in saved["rows"]}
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
