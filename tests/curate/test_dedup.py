"""`dedup` against brute force, on ids that the tests choose."""

import random
from itertools import pairwise

import numpy as np
import pytest
from support.duplicates import check_against_brute_force, edit, planted, rows_of, similarity
from support.stores import PartLimits, make_store

import tokenmill
from tokenmill.curate import buckets, duplicates, verify
from tokenmill.curate.signatures import choose_bands
from tokenmill.curate.spill import Spill
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources

TINY = Resources(3, 1 << 30, batch_bytes=2048)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(3))
def test_near_duplicates_are_those_of_brute_force(tmp_path, seed):
    documents = planted(seed, 900)
    tokens = make_store(tmp_path, documents, vocab_size=[65_536, 200_000][seed % 2], limits=PartLimits(20_000, 500))
    found, wanted = check_against_brute_force(documents, tokenmill.dedup(tokens, near=0.8), 0.8)
    assert wanted > 150
    assert found >= 0.99 * wanted


@pytest.mark.parametrize("near", [0.5, 0.65, 0.9, 1])
def test_other_thresholds(tmp_path, near):
    documents = planted(7, 500)
    found, wanted = check_against_brute_force(
        documents, tokenmill.dedup(make_store(tmp_path, documents), near=near), near
    )
    assert found >= 0.99 * wanted > 20


@pytest.mark.parametrize("near", np.linspace(0.5, 1, 26))
def test_bands_reach_their_recall(near):
    count, size = (bands := choose_bands(near)).shape
    assert 1 - (1 - near**size) ** count >= 0.98
    assert len({frozenset(band) for band in bands.tolist()}) == count


@pytest.mark.kernels
@pytest.mark.parametrize("hashes", ["none", "true", "colliding"])
def test_exact_duplicates_are_those_of_brute_force(tmp_path, hashes):
    rng = random.Random(1)
    documents = [rng.choices([1, 2], k=rng.choice([0, 1, 2, 4, 5, 6])) for _ in range(600)]
    given = {"none": None, "true": [hash(tuple(at)) % 2**64 for at in documents]}
    given["colliding"] = [each % 8 for each in given["true"]]
    clean = tokenmill.dedup(make_store(tmp_path, documents, hashes=given[hashes]))
    firsts = [documents.index(document) for document in documents]
    assert rows_of(clean) == [(at, "exact", first, 1.0) for at, first in enumerate(firsts) if first != at]
    assert [ids.tolist() for ids in clean] == [documents[at] for at in sorted(set(firsts))]


def test_a_chain_removes_nothing_for_a_document_that_went(tmp_path):
    """Each is like the one before, and unlike the one before that. The last is a copy of the second."""
    documents = [list(range(1 + 7 * at, 105 + 7 * at)) for at in range(400)]
    clean = tokenmill.dedup(make_store(tmp_path, [*documents, documents[1]]), near=0.8, memory=TINY)
    check_against_brute_force([*documents, documents[1]], clean, 0.8)
    assert 200 <= len(clean) <= 202
    assert rows_of(clean)[-1] == (400, "near", 0, 93 / 107)


@pytest.mark.kernels
def test_pairs_just_at_the_threshold_go_whatever_their_lengths(tmp_path):
    """One is the start of the other, and has just 9 in 10 of its shingles. Their bitmaps may differ in length."""
    rng, documents = random.Random(0), []
    for tenth in range(1, 220):
        whole = rng.sample(range(1, 60_000), 10 * tenth + 4)
        documents += [whole, whole[:-tenth]][:: rng.choice([1, -1])]
    tokens = make_store(tmp_path, documents)
    rows = rows_of(tokenmill.dedup(tokens, near=0.9))
    assert len(rows) >= 0.95 * 219
    assert {row[3] for row in rows} == {0.9}
    assert not rows_of(tokenmill.dedup(tokens, near=0.90001))


def test_a_slow_drift_is_followed_past_the_first_members_of_its_buckets(tmp_path):
    documents = [list(range(1 + at, 3001 + at)) for at in range(800)]
    clean = tokenmill.dedup(make_store(tmp_path, documents), near=0.8)
    assert 3 <= len(clean) <= 800 // verify.WINDOW + 1


def test_a_shared_template_removes_nothing_and_hides_no_copy(tmp_path, capsys):
    rng, template = random.Random(0), list(range(1, 161))
    documents = [template + rng.choices(range(200, 60_000), k=40) for _ in range(1200)]
    documents += [[*document, 7] for document in documents[-200:]]
    clean = tokenmill.dedup(make_store(tmp_path, documents), near=0.8)
    assert [(row[0], row[2]) for row in rows_of(clean)] == [(at, at - 200) for at in range(1200, 1400)]
    assert "resembled too many others to be compared with all" in capsys.readouterr().err


def test_many_copies_of_one_page_and_the_notice(tmp_path, capsys):
    page = list(range(1, 41))
    documents = [[9, 9, 9], *([*page, 50 + at] if at % 2 else page for at in range(70_000)), [9, 9, 9], [9, 9]]
    clean = tokenmill.dedup(make_store(tmp_path, documents, vocab_size=100_000), near=0.8, threads=4)
    assert [ids.tolist() for ids in clean] == [[9, 9, 9], page, [9, 9]]
    assert clean.summary["removed"]["reasons"] == {"exact": 35_000, "near": 35_000}
    said = capsys.readouterr().err
    assert "removed 70,000 of 70,003 documents" in said
    assert (
        "its largest groups are:\ntokenmill:   69,999 documents for document 1\ntokenmill:   1 document for document 0"
        in said
    )


def test_books_and_the_budget_that_they_need(tmp_path):
    rng = random.Random(0)
    book = np.random.default_rng(0).integers(1, 60_000, 1_100_000).tolist()
    documents = [book, book[:700_000], copy := edit(rng, book, 3000), [1]]
    tokens = make_store(tmp_path, documents)
    ((document, _, match, found),) = rows_of(tokenmill.dedup(tokens, near=0.8, memory="400M"))
    assert (document, match) == (2, 0)
    assert found == similarity(book, copy)
    with pytest.raises(
        TokenmillError, match=r"comparing a document of 1,1\S+ tokens needs more memory .* give --memory"
    ):
        tokenmill.dedup(tokens, near=0.8, memory=Resources(1, 300 << 20))


def test_no_threads_or_budget_change_the_result(tmp_path):
    rng, template = random.Random(0), list(range(1, 81))
    documents = planted(3, 300) + [edit(rng, template, rng.randrange(4)) for _ in range(900)]
    rng.shuffle(documents)
    results = []
    for at, memory in enumerate([Resources(1, 4 << 30), TINY, Resources(16, 8 << 30, batch_bytes=10_000)]):
        clean = tokenmill.dedup(make_store(tmp_path / str(at), documents), near=0.8, memory=memory)
        results.append(rows_of(clean))
    assert results[0] == results[1] == results[2]
    found, wanted = check_against_brute_force(documents, clean, 0.8)
    assert found >= 0.99 * wanted


def test_views_go_by_their_own_order(tmp_path):
    documents = planted(4, 300)
    tokens = make_store(tmp_path, documents, limits=PartLimits(9000, 100))
    for indexes in (np.random.default_rng(0).integers(0, 300, 400), np.arange(299, 280, -1), np.arange(0)):
        found, wanted = check_against_brute_force(
            [documents[at] for at in indexes], tokenmill.dedup(tokens[indexes], near=0.8), 0.8
        )
        assert found >= wanted - 1


def test_an_earlier_source_wins(tmp_path):
    page = list(range(1, 60))
    books, web = make_store(tmp_path / "b", [[5], page]), make_store(tmp_path / "w", [[*page, 3], [6], [5], [6]])
    for source in (web, web[:], tmp_path / "w"):
        both = tokenmill.dedup({"books": books, "web": source}, near=0.8)
        assert (len(both["books"]), len(both["books"].removed()), len(both["web"])) == (2, 0, 1)
        assert both["web"].removed().to_pydict() == {
            "document": [0, 2, 3],
            "reason": ["near", "exact", "exact"],
            "match": [1, 0, 1],
            "similarity": [55 / 56, 1, 1],
            "match_source": ["books", "books", "web"],
        }
    assert len(tokenmill.dedup({"one": books, "again": books})["again"]) == 0


def test_bad_arguments(tmp_path):
    tokens, other = make_store(tmp_path / "a", [[1]]), make_store(tmp_path / "b", [[1]], tokenizer=b'{"model": 1}')
    for near in (0, 0.49, 80, True, "0.8", float("nan")):
        with pytest.raises(UsageError, match="--near must be a Jaccard similarity"):
            tokenmill.dedup(tokens, near=near)
    for source, message in (
        ({}, "at least one"),
        ([tokens], "not list"),
        ({"a": tokens, "b": other}, "different tokenizers"),
    ):
        with pytest.raises(UsageError, match=message):
            tokenmill.dedup(source)
    for plain in (tokens, tokenmill.dedup(tokens).shuffle()):
        with pytest.raises(UsageError, match="no record of removals"):
            plain.removed()


def test_a_failed_task_stops_those_that_wait_for_it(tmp_path, monkeypatch):
    tokens, plan = make_store(tmp_path, [list(range(1 + 7 * at, 105 + 7 * at)) for at in range(400)]), verify._plan
    monkeypatch.setattr(verify, "_plan", lambda links, *rest: plan(links, *rest) if links[:, 0].min() > 5 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tokenmill.dedup(tokens, near=0.8, memory=TINY)


@pytest.mark.kernels
@pytest.mark.parametrize("spread", [1, 40, 1 << 40, 1 << 63])
def test_a_spill_gives_every_row_once_in_small_partitions(spread):
    keys = np.random.default_rng(0).integers(0, spread, 20_000)
    spill, rows = Spill(2, 0, 1 << 63, 0, TINY), np.column_stack([keys, np.arange(len(keys))])
    for some in np.array_split(rows, 30):
        spill.add(some)
    found = [partition.read() for partition in spill.partitions()]
    assert sorted(np.concatenate(found).tolist()) == sorted(rows.tolist())
    assert all(one[:, 0].max() < other[:, 0].min() for one, other in pairwise(found))
    assert max(map(len, found)) <= 1024 or spread < 1 << 63


@pytest.mark.kernels
def test_large_buckets_are_never_read_whole(tmp_path, monkeypatch):
    """Three pages have more copies than a task has rows, and hashes that lie side by side, among those of others."""
    rng, page = random.Random(0), list(range(1, 41))
    kinds = [rng.choice([0, 0, 1, 2, 3, 4 + at]) for at in range(12_000)]
    documents = [[*page, 50 + at] if kind == 3 else [kind + 1] for at, kind in enumerate(kinds)]
    hashes = [(4 + at) << 40 if kind == 3 else kind for at, kind in enumerate(kinds)]
    tokens = make_store(tmp_path, documents, hashes=hashes)
    wanted = rows_of(tokenmill.dedup(tokens, near=0.9))
    assert len(wanted) == sum(kind <= 3 for kind in kinds) - 4
    sizes, sort = [], buckets._sort_by_bucket
    monkeypatch.setattr(buckets, "_sort_by_bucket", lambda rows: sizes.append(len(rows)) or sort(rows))
    assert rows_of(tokenmill.dedup(tokens, near=0.9, memory=TINY)) == wanted
    assert max(sizes) <= 1024


def test_a_few_duplicates_far_apart_make_small_tasks(tmp_path, monkeypatch):
    tokens = make_store(tmp_path, [[1 + at * (at % 700 > 0)] for at in range(5000)])
    sizes, decide = [], verify._decide
    monkeypatch.setattr(verify, "_decide", lambda task, *rest: sizes.append(len(task.tried)) or decide(task, *rest))
    assert [row[0] for row in rows_of(tokenmill.dedup(tokens, memory=TINY))] == list(range(700, 5000, 700))
    assert max(sizes) <= 256


def test_too_many_documents_for_the_budget_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "DOCUMENT_BYTES", 100 << 20)
    tokens = make_store(tmp_path, [[1], [1], [2]])
    with pytest.raises(TokenmillError, match=r"deduplicating 3 documents needs more .* give --memory 615M"):
        tokenmill.dedup(tokens, memory="400M")
    assert len(tokenmill.dedup(tokens, memory="615M")) == 2
