"""Everything tokenmill says while it works: a bar on a terminal or in a notebook, plain lines in a log.

What came from a corpus or a vocabulary is made printable first, so that it cannot act on the terminal.
"""

import os
import sys
import threading
import time
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from tokenmill.errors import for_caller

MAX_LISTED = 30  # Names in one message.
LISTED_ITEMS = 12

BYTES = "B"
FIRST_REPORT_SECONDS = 0.5  # A shorter phase passes in silence.
REDRAW_SECONDS = 0.2
LOG_SECONDS = 5.0
BAR_WIDTH = 20

_quiet = ContextVar("quiet", default=False)
_screen = threading.Lock()
_open_phases: list["Phase"] = []
_drawn_width = 0


def printable(text: str) -> str:
    """`text` on one line, with every control or invisible character spelled as an escape."""
    if (text := text.replace("\n", "\\n").replace("\t", "\\t")).isprintable():  # As most text then is.
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def display_width(text: str) -> int:
    """The columns that printable text takes: two for a wide character such as 中, and none for a combining mark."""
    composed = unicodedata.normalize("NFC", text)  # The letters of a Korean syllable become one character.
    spacing = (character for character in composed if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


def align_rows(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row of a table, with its name on the left and its figures aligned on the right."""
    widths = [max(map(display_width, column)) for column in zip(*rows, strict=True)]

    def align(row: Sequence[str]) -> str:
        gaps = [" " * (width - display_width(cell)) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])])

    return list(map(align, rows))


def describe(summary: Mapping[str, Any]) -> str:
    """A summary as aligned lines of names and values."""
    rows = list(_rows(summary, indent=""))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}".rstrip() for name, value in rows)


def _rows(summary: Mapping[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    for key, value in summary.items():
        name = indent + printable(str(key))
        if isinstance(value, Mapping) and value:
            yield name, ""
            yield from _rows(value, f"{indent}  ")
        else:
            yield name, _shown(value)


def _shown(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}"
        case [_, *_]:
            rest = f" and {len(value) - LISTED_ITEMS:,} more" if len(value) > LISTED_ITEMS else ""
            return ", ".join(map(_shown, value[:LISTED_ITEMS])) + rest
    return printable(str(value)) if value else "none"


@contextmanager
def quietly(quiet: bool) -> Iterator[None]:
    """Silences this block, and the workers it starts, if `quiet`."""
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def note(message: str) -> None:
    """Tells the user one line."""
    if not _quiet.get():
        _show(f"tokenmill: {printable(for_caller(message))}", lasting=True)


class Phase:
    """One step of a job. Any thread may advance it, and `total` may be set once it is known."""

    def __init__(self, name: str, total: int | None, unit: str, done: int, steady: bool = True) -> None:
        self.name, self.total, self.unit, self.done = printable(name), total, unit, done
        self._done_before, self._steady = done, steady
        self._started = time.monotonic()
        self._lock = threading.Lock()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.done += amount

    def status(self, *, bar: bool) -> str:
        elapsed, rate = self._elapsed_and_rate()
        head, parts = f"{self.name}:", []
        if self.total:
            share = min(self.done / self.total, 1.0)
            filled = int(share * BAR_WIDTH)
            head += f" [{'#' * filled:-<{BAR_WIDTH}}]" if bar else ""
            parts += [f"{share:.0%} of {self._amount(self.total)}"]
        elif self.done:
            parts += [self._amount(self.done)]
        if rate and self._steady:
            parts += [f"{self._amount(rate)}/s"]
        if rate and self._steady and self.total:
            parts += [f"{format_time(max(self.total - self.done, 0) / rate)} left"]
        else:
            parts += [f"{format_time(elapsed)} so far"]
        return f"{head} {', '.join(parts)}"

    def result(self) -> str:
        elapsed, rate = self._elapsed_and_rate()
        if not rate:
            return f"{self.name}: done in {format_time(elapsed)}"
        return f"{self.name}: {self._amount(self.done)} in {format_time(elapsed)}, {self._amount(rate)}/s"

    def _elapsed_and_rate(self) -> tuple[float, float]:
        elapsed = time.monotonic() - self._started
        return elapsed, (self.done - self._done_before) / elapsed if elapsed else 0.0  # Some clocks tick slowly.

    def _amount(self, amount: float) -> str:
        if self.unit == BYTES:
            return format_size(amount)
        if amount >= 1e6:
            return f"{amount / 1e6:,.1f}M {self.unit}"
        return f"{amount:,.0f} {self.unit}" if amount >= 10 else f"{amount:.2g} {self.unit}"


@contextmanager
def phase(
    name: str, total: int | None = None, unit: str = BYTES, done: int = 0, steady: bool = True
) -> Iterator[Phase]:
    """Reports on the block from a thread of its own, so that even one long kernel call never looks stuck.

    `done` is the work that an earlier run finished. Unless the work is `steady`, no time is predicted. Of nested
    phases, the innermost is shown.
    """
    current = Phase(name, total, unit, done, steady)
    if _quiet.get():
        yield current
        return
    ended, shown = threading.Event(), threading.Event()
    reporter = threading.Thread(target=_report, args=(current, ended, shown), daemon=True)
    _open_phases.append(current)
    with suppress(RuntimeError):  # The system allows no more threads.
        reporter.start()
    last_line = ""
    try:
        yield current
        last_line = current.result()
    finally:
        ended.set()
        if reporter.is_alive():
            reporter.join()
        _open_phases.remove(current)
        if shown.is_set():
            _show(last_line, lasting=bool(last_line))


def list_names(names: Iterable[str]) -> str:
    listed = [repr(name[:60]) for name in names]
    return ", ".join(listed[:MAX_LISTED]) + (", ..." if len(listed) > MAX_LISTED else "")


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.{2 if size < 10 * scale else 0}f} {unit}"
    return f"{size:.0f} B"


def format_time(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _report(current: Phase, ended: threading.Event, shown: threading.Event) -> None:
    live = _can_redraw()
    pause = FIRST_REPORT_SECONDS
    while not ended.wait(pause):
        if _open_phases[-1] is current:
            _show(_fit_to_terminal(current) if live else current.status(bar=False), lasting=not live)
            shown.set()
        pause = REDRAW_SECONDS if live else LOG_SECONDS


def _fit_to_terminal(current: Phase) -> str:
    """The status on one row, since a carriage return cannot take back a line that wrapped."""
    line, columns = current.status(bar=True), 0
    with suppress(OSError, ValueError, AttributeError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    return current.status(bar=False)[: columns - 1] if 0 < columns <= len(line) else line


def _can_redraw() -> bool:
    """Terminals and notebooks both honour a carriage return."""
    return sys.stderr is not None and (sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel"))


def _show(line: str, *, lasting: bool) -> None:
    """Writes a line to stderr. A log that is closed or full does not stop the job."""
    global _drawn_width
    if sys.stderr is None:
        return
    with _screen, suppress(OSError):
        if _drawn_width:
            line = f"\r{' ' * _drawn_width}\r{line}"
        _drawn_width = 0 if lasting else len(line.rpartition("\r")[2])
        print(line, end="\n" if lasting else "", file=sys.stderr, flush=True)
