"""Random mixes against their own items: what the summary counts, and what saving keeps."""

# ruff: noqa: F811
import json
import pickle
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.command import run, summary_of, write_jsonl
from support.masks import make_chat_store, random_masks
from support.stores import files_in, make_store, numbered, sample_documents, tokenizer_file  # noqa: F401

import tokenmill
from tokenmill import Blocks, Mix, TokenmillError, Tokens, mix
from tokenmill.api.commands import info, show
from tokenmill.dataset import block_counts, schedule
from tokenmill.dataset.blocks import packing_of
from tokenmill.dataset.packing import Packing

PAD = 60_000


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("stores"), random.Random(0)
    masks = random_masks(rng, 60)
    for name in "ab":
        make_store(folder / name, numbered(rng.choices([0, 0, 1, 2, 3, 8, 16, 30], k=70)), shard_documents=30)
    make_chat_store(folder / "chat", numbered(list(map(len, masks))), masks)
    return folder


def random_slice(rng, length):
    some = slice(rng.randrange(length // 3 + 1), length - rng.randrange(length // 3 + 1))
    return rng.choice(
        [slice(None), slice(None), some, some, slice(None, None, -1), slice(-2, None, -3), slice(1, None, 2)]
    )


def random_mix(rng, stores):
    sources, size, boundaries = {}, rng.choice([4, 8, 13]), rng.random() < 0.6
    for name in "xyz"[: rng.randint(1, 3)]:
        tokens = Tokens.open(*(stores / each for each in rng.choice([["a"], ["b", "a"], ["chat"]])))
        tokens = rng.choice([tokens, tokens[5:][::-1], tokens[[*range(50), 3, 3]]])
        options = {"packing": rng.choice(["concat", "best-fit", "document"]), "last": rng.choice(["drop", "pad"])}
        options |= {} if options["packing"] == "concat" else {"overlong": rng.choice(["split", "truncate"])}
        blocks = tokens.blocks(size, **options, pad_id=PAD, boundaries=boundaries)
        sources[name] = blocks[random_slice(rng, len(blocks))] or tokens.blocks(size, pad_id=PAD, boundaries=boundaries)
    starts = [0, *map(str, sorted(rng.sample(range(size, 150 * size, size), rng.randrange(3))))]
    phases = [(start, {name: rng.choice([0, 0.1, 1 / 3, 7]) for name in sources} | {"x": 1}) for start in starts]
    data = mix(sources, weights=phases, tokens=160 * size, max_epochs=200, seed=rng.getrandbits(64))
    return data[random_slice(rng, len(data))]


def check_counts(counted, data):
    expected = {name: Counter() for name in counted["sources"]}
    for at, item in enumerate(data):
        ids, targets = item["input_ids"], int((item["labels"] != -100).sum())
        tokens = {"tokens": len(ids), "real_tokens": (ids != PAD).sum(), "padding_tokens": (ids == PAD).sum()}
        expected[data.origin(at)["source"]].update(items=1, target_tokens=targets, **tokens)
    for key in ("items", "tokens", "real_tokens", "target_tokens", "padding_tokens"):
        assert {name: row[key] for name, row in counted["sources"].items()} == {n: c[key] for n, c in expected.items()}
        assert counted[key] == sum(counts[key] for counts in expected.values())


@pytest.mark.parametrize("seed", range(40))
def test_the_summary_is_exact_and_a_loaded_mix_equals_the_saved_one(stores, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(block_counts, "RUN_TOKENS", rng.choice([20, 1000]))
    monkeypatch.setattr(schedule, "RUN", rng.choice([7, 1000]))
    data = random_mix(rng, stores)
    summary, position = json.loads(json.dumps(data.summary)), 0
    check_counts(summary, data)
    for phase in summary["phases"]:
        assert phase["first_item"] == position
        check_counts(phase, data[position : (position := position + phase["items"])])
    assert position == len(data)
    data.save(tmp_path)
    loaded = pickle.loads(pickle.dumps(Mix.load(tmp_path)))
    assert loaded.summary == {"path": str(tmp_path), **summary}
    assert list(map(loaded.origin, range(len(data)))) == list(map(data.origin, range(len(data))))
    for ours, theirs in zip(loaded, data, strict=True):
        assert ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize("packing", ["best-fit", "document"])
def test_a_plan_of_several_windows_is_counted(stores, packing):
    reader = packing_of(Tokens.open(stores / "a").blocks(8)).reader
    data = mix({"a": Blocks(Packing(reader, 8, packing, "pad", PAD, window=2), True)}, max_epochs=1.5)
    check_counts(data.summary, data)


def make_mix(folder, **options):
    tokens = Tokens.open(folder / "tokens")
    sources = {"all": tokens.blocks(32), "some": tokens[::-2].blocks(32, packing=options.pop("packing", "best-fit"))}
    weights = [(0, {"all": 1, "some": 1}), ("320", {"some": 1})]
    return mix(sources, **{"weights": weights, "tokens": 960} | options)


@pytest.fixture
def project(tmp_path, tokenizer_file):
    """With a store in `tokens`, and a mix of it in `run/mix`."""
    folder = tmp_path / "project"
    (folder / "crawl").mkdir(parents=True)
    write_jsonl(folder / "crawl/1.jsonl", sample_documents(30))
    tokenmill.tokenize(folder / "crawl", tokenizer_file, folder / "tokens")
    make_mix(folder).save(folder / "run/mix")
    return folder


def test_a_saved_mix_survives_an_append_and_a_move(project, tmp_path, tokenizer_file):
    items = list(make_mix(project))
    write_jsonl(project / "crawl/2.jsonl", sample_documents(9))
    tokenmill.tokenize(project / "crawl", tokenizer_file, project / "tokens", append=True)
    with pytest.raises(TokenmillError, match=r"another mix: the source 'all' had 30 documents .* now has 39 documents"):
        make_mix(project).save(project / "run/mix")
    shutil.rmtree(project / "tokens/cache")
    np.testing.assert_equal(list(Mix.load(project.rename(tmp_path / "moved") / "run/mix")), items)


def test_a_replaced_or_missing_store_is_named(project, tokenizer_file):
    tokenmill.tokenize(sample_documents(30)[::-1], tokenizer_file, project / "tokens", overwrite=True)
    with pytest.raises(TokenmillError, match=r"mix is a mix of .*tokens, which was replaced after the mix was saved"):
        Mix.load(project / "run/mix")
    shutil.rmtree(project / "tokens")
    with pytest.raises(TokenmillError, match=r"not there; .* put that one at \.\./\.\./tokens from the mix"):
        Mix.load(project / "run/mix")


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"seed": 1}, "the seed was 0, and is now 1"),
        ({"tokens": 640}, "the items were 0 to 30, and are now 0 to 20"),
        ({"packing": "document"}, "the source 'some' had packing='best-fit', and now has packing='document'"),
        ({"weights": {"all": 3, "some": 1}}, "share of 'all' was 0.5, and is now 0.75; phase 1, from item 10, is gone"),
        (
            {"weights": [(0, {"all": 2, "some": 2}), (11, {"some": 5})]},
            "mix: phase 1 started at item 10, and now at 11",
        ),
    ],
)
def test_saving_again_changes_nothing_and_another_mix_is_named(project, options, difference):
    before = files_in(project / "run")
    make_mix(project).save(project / "run/mix")
    with pytest.raises(TokenmillError, match=difference):
        make_mix(project, **options).save(project / "run/mix")
    assert files_in(project / "run") == before


def test_saving_again_mends_a_mix_whose_store_moved_or_whose_view_is_lost(project):
    items, moved = list(make_mix(project)), project / "disk"
    moved.mkdir()
    (project / "tokens").rename(moved / "tokens")
    np.testing.assert_equal(list(make_mix(moved).save(project / "run/mix")), items)
    shutil.rmtree(next(project.glob("run/mix/view-*")))
    np.testing.assert_equal(list(make_mix(moved).save(project / "run/mix")), items)


def test_only_a_mix_is_overwritten(project):
    other = mix({"one": Tokens.open(project / "tokens")[:9].blocks(8)})
    np.testing.assert_equal(list(other.save(project / "run/mix", overwrite=True)), list(other))
    assert len(list(project.glob("run/mix/view-*"))) == 1
    for name in ("tokens", "crawl"):
        with pytest.raises(TokenmillError, match="and no mix"):
            other.save(project / name, overwrite=True)
    with pytest.raises(TokenmillError, match="or a saved mix"):
        tokenmill.export(other, project / "run/mix", to="arrow", overwrite=True)


def test_a_saved_mix_or_view_is_neither_a_place_for_a_store_nor_a_corpus(project, tokenizer_file):
    Tokens.open(project / "tokens")[:3].save(project / "run/view")
    for kind in ("mix", "view"):
        with pytest.raises(TokenmillError, match=f"is a saved {kind}"):
            tokenmill.tokenize(["text"], tokenizer_file, project / "run" / kind, overwrite=True)
    make_mix(project).save(project / "crawl/mix")
    dry = tokenmill.tokenize(project / "crawl", tokenizer_file, project / "again", dry_run=True)
    assert dry["files"] == [str(project / "crawl/1.jsonl")]


def test_ranks_may_save_at_once(project):
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(make_mix(project).save, [project / "shared"] * 4))
    assert [len(each) for each in saved] == [30] * 4


def test_a_remote_mix(project):
    data = make_mix(project)
    np.testing.assert_equal(list(data.save(f"memory://{project.parent.name}/mix")), list(data))
    assert info(f"memory://{project.parent.name}/mix")["items"] == 30


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"seed": 0', '"seed": 1', "mix.json is damaged"), ('"version": 1', '"version": 2', "upgrade tokenmill")],
)
def test_damage_is_found(project, old, new, message):
    record = project / "run/mix/mix.json"
    text = record.read_text()
    shutil.rmtree(next(project.glob("run/mix/view-*")))
    with pytest.raises(TokenmillError, match=r"view-\w+ is missing"):
        Mix.load(project / "run/mix")
    record.write_text(text.replace(old, new))
    with pytest.raises(TokenmillError, match=message):
        Mix.load(project / "run/mix")


def test_the_commands_take_a_saved_mix(project):
    data = Mix.load(path := project / "run/mix")
    assert run("info", path).stdout == f"{data.summary}\n"
    assert run("show", path, "--block", 17).stdout == f"{data.show(17)}\n"
    assert summary_of("export", path, "--to", "arrow", "-o", project / "out")["tokens"] == 960
    assert tokenmill.export(path, project / "ranks", to="tiktoken")
    for call, message in [
        (lambda: show(str(path), block=30), "they count from 0"),
        (lambda: show(str(path), block=0, block_size=8), "give only --block N|give only block=N"),
        (lambda: tokenmill.export(path, project / "more", to="arrow", seed=1), "exported as it is"),
        (lambda: tokenmill.export([path, path], project / "more", to="arrow"), "is a saved mix"),
        (lambda: Mix.load(project / "tokens"), "is not a saved mix"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            call()


def test_the_released_sample(tmp_path):
    for name in ("0.3/tokens", "0.4/mix"):
        shutil.copytree(Path(__file__).parents[1] / "released" / name, tmp_path / name)
    data = Mix.load(tmp_path / "0.4/mix")
    assert [tuple(data.origin(at).values()) for at in (0, 3, 7)] == [("all", 1, 0), ("all", 1, 1), ("some", 0, 2)]
    assert [item["input_ids"].tolist() for item in data[2:5]] == [
        [307, 282, 291, 2, 1, 306, 301, 309],
        [279, 63, 275, 65, 291, 293, 292, 2],
        [1, 289, 305, 308, 291, 261, 304, 289],
    ]
