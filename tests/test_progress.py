import io
import os
import pty
import termios
import threading

import pytest

from tokenmill import progress
from tokenmill.progress import display_width


def test_a_status_has_share_rate_and_time_left(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 10, 10]).__next__)
    phase = progress.Phase("counting", 4_000_000_000, progress.BYTES, 900_000_000)
    phase.advance(100_000_000)
    assert phase.status(bar=True) == "counting: [#####---------------] 25% of 4.00 GB, 10 MB/s, 5 min 0 s left"
    assert phase.result() == "counting: 1.00 GB in 10.0 s, 10 MB/s"


def test_no_time_is_predicted_for_unsteady_work(monkeypatch):
    monkeypatch.setattr(progress.time, "monotonic", iter([0, 10]).__next__)
    phase = progress.Phase("compiling", 50, "kernels", 0, steady=False)
    phase.advance()
    assert phase.status(bar=False) == "compiling: 2% of 50 kernels, 10.0 s so far"


def test_a_notebook_gets_a_bar_that_redraws(monkeypatch):
    shown = threading.Event()

    class OutStream:
        __module__ = "ipykernel.iostream"
        text = ""

        def write(self, text):
            self.text += text
            if "\rworking: [" in self.text:
                shown.set()

        def isatty(self):
            return False

        flush = isatty

    monkeypatch.setattr("sys.stderr", OutStream())
    with progress.phase("working", 10):
        assert shown.wait(30)


@pytest.mark.parametrize("columns", [30, 80, 200])
def test_a_status_fits_one_row_of_the_terminal(monkeypatch, columns):
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, columns))
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", terminal)
        with progress.phase("training Unigram", 2_000_000_000, "characters") as phase:
            phase.advance(1_000_000_000)
            line = screen.read(1000).decode().split("\r")[0]
    assert line.startswith("training Unigram: ") and "50%" in line and len(line) < columns
    assert ("[###" in line) == (columns == 200)


def test_a_log_that_nobody_reads_does_not_stop_the_work(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb", buffering=0) as pipe, monkeypatch.context() as patch:
        for stream in (io.TextIOWrapper(pipe, write_through=True), None):
            patch.setattr("sys.stderr", stream)
            progress.note("half way")
    assert capsys.readouterr().out == ""


def test_a_file_name_cannot_forge_a_line_or_reach_the_terminal(capsys):
    progress.note("skipped a\x1b[2J\ntokenmill: done.txt")
    said = capsys.readouterr().err
    assert "\x1b" not in said and said.count("\n") == 1 and "done.txt" in said


@pytest.mark.parametrize(
    ("text", "width"), [("abc", 3), ("中文a", 5), ("q\u0301", 1), ("\u1112\u1161\u11ab", 2), ("", 0)]
)
def test_wide_characters_take_two_columns_and_combining_marks_none(text, width):
    assert display_width(text) == width
