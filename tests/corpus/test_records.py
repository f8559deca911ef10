"""WET, FASTA and wikiextractor's files give one document for each record."""

import bz2
import gzip
import io
import random
import re

import pytest
from support.reading import read, read_with_statistics
from support.text import messy_documents
from warcio.warcwriter import WARCWriter

from tokenmill import TokenmillError


def warc(texts, kind="conversion", *, compress=False):
    writer = WARCWriter(sink := io.BytesIO(), gzip=compress)
    writer.write_record(writer.create_warcinfo_record("a.warc.wet", {"description": "not a document"}))
    for text in texts:
        writer.write_record(writer.create_warc_record("http://example.org/", kind, io.BytesIO(text.encode())))
    return sink.getvalue()


def fasta(texts, end="\n"):
    records = ([f">seq{at} a gene", *re.findall(".{1,60}", text)] for at, text in enumerate(texts))
    return "".join(line + end for record in records for line in record).encode()


def wikiextractor(texts):
    return "".join(f'<doc id="{at}" url="u" title="A > B">\n{text}\n</doc>\n' for at, text in enumerate(texts)).encode()


RNG = random.Random(0)
PAGES = [*messy_documents(0, 40), "WARC/1.0\r\nWARC-Type: conversion\r\n\r\n", "é" * 700_000]
GENES = ["".join(RNG.choices("ACGT", k=length)) for length in (100, 0, 60, 1, 1_200_000, 61)]
ARTICLES = ["Title\n\nFirst <b>words</b>.\n", "", "a </doc> in a line", "é" * 700_000]
CASES = {"a.warc.wet": (warc, PAGES), "a.fasta": (fasta, GENES), "wiki_00": (wikiextractor, ARTICLES)}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda content: bz2.compress(content, 1)], ids=range(3))
def test_each_record_is_a_document_without_its_header(tmp_path, name, pack):
    write, texts = CASES[name]
    for file in (tmp_path / name, tmp_path / "unnamed.txt"):
        file.write_bytes(pack(write(texts)))
        assert read(file, 1 << 16, 1 << 18) == texts


def test_wet_as_common_crawl_packs_it_and_fasta_as_windows_saves_it(tmp_path):
    (tmp_path / "a.warc.wet.gz").write_bytes(warc(["one", "two"], compress=True))
    (tmp_path / "b.fa").write_bytes(b"\xef\xbb\xbf" + fasta(["ACGT" * 20, "GG"], "\r\n"))
    assert read(tmp_path) == ["one", "two", "ACGT" * 20, "GG"]


@pytest.mark.parametrize(("write", "cut"), [(warc, 8), (wikiextractor, 9)])
def test_a_cut_off_record_is_located_or_skipped(tmp_path, write, cut):
    (file := tmp_path / "a").write_bytes(write(["first page", "second page"])[:-cut])
    with pytest.raises(TokenmillError, match="record 2: the file is cut off"):
        read(file)
    documents, statistics = read_with_statistics(file, on_error="skip")
    assert documents == ["first page", ""] and statistics.skipped == 1


@pytest.mark.parametrize(
    ("content", "tool"),
    [(warc(["<html>"], "resource"), "trafilatura"), (b'<mediawiki xmlns="x">\n<page/>', "wikiextractor")],
    ids=range(2),
)
def test_markup_is_refused_with_the_name_of_a_tool(tmp_path, content, tool):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(TokenmillError, match=tool):
        read(tmp_path, on_error="skip")
    assert read(tmp_path, documents="file") == [content.decode()]


@pytest.mark.parametrize("name", ["a.fasta", "a.txt"])
@pytest.mark.parametrize("content", [fasta(["ACGT" * 20, "GG"]), wikiextractor(["one", "two"])], ids=range(2))
def test_records_whose_lines_end_in_cr_alone_are_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.replace(b"\n", b"\r"))
    with pytest.raises(TokenmillError, match="carriage return alone"):
        read(tmp_path, on_error="skip")


@pytest.mark.parametrize("text", ["> a quote\nand its answer\n", ">hello\nworld\n", "<doc>\nhello\n</doc>\n"])
def test_prose_is_not_taken_for_records(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read(tmp_path) == [text]
