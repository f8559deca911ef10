"""tokenmill beside tokenizers 1.0, which a child process finds first on its path, against tokenmill beside 0.x."""

import json
import os
import random
import sys

import pytest
import tokenizers
from support import pipelines as p
from support.command import run, write_jsonl
from support.real import BERT_UNCASED, T5, hub_file
from support.retraining import link_tokenizers_1
from support.text import messy_documents, stdlib_documents

from tokenmill.pretokenize.unicode_names import describe_difference
from tokenmill.spec import library
from tokenmill.spec.defaults import fill_defaults
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Unigram, WordPiece, number_tokens
from tokenmill.spec.spec import FLAGS, Spec
from tokenmill.spec.steps import BYTE_CHARACTERS

TEXTS = messy_documents(0, 60, ["<s>", "</s>", "[SEP]"])
BYTES = Bpe(vocab=number_tokens(BYTE_TOKENS), byte_fallback=True).to_json()
BYTE_LEVEL = Bpe(vocab=number_tokens(BYTE_CHARACTERS)).to_json()
STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
# What normalizers drop, expand, reorder and compose, and what looks like a token.
AWKWARD = [*"ab e<>  \r\n\t\0\u200b\u200d\u0301\u0323\u0334\u0344\u0f73ﬁª…İẛ가\u1100\u1161中ｶﾞ😀🏽é▁\u3000\ufeff5'sΣ"]
AWKWARD += ["\uff21", "<s>", "</s>", "<unk>", "[MASK]", "<0x41>", " x y"]

JOBS = """
result = []
for number, like in enumerate(data["bases"]):
    tokenizer = tokenmill.train(data["corpus"], like=like, vocab_size=1000, output=f"{number}/tok", quiet=True)
    tokens = tokenmill.tokenize(data["corpus"], f"{number}/tok", f"{number}/tokens", eos=False, quiet=True)
    tokens.where("n_tokens > 20").save(f"{number}/long", copy=True)
    for near in (None, 0.8):
        kept = tokenmill.dedup(tokens, near=near, quiet=True)
        assert 0 < len(kept) < len(tokens)
        kept.save(f"{number}/kept-{near}", copy=True)
    for parse in (False, True):
        encoded = [tokenizer.encode(text, parse_special=parse).tolist() for text in data["texts"]]
        result.append([tokenizer.offsets(text, parse_special=parse) for text in data["texts"]])
        result += [encoded, [tokenizer.decode(ids, skip_special=parse) for ids in encoded]]
tokenmill.compare([f"{at}/tok" for at in range(number + 1)], on=data["texts"], html="page.html", quiet=True)
result.append(open("page.html").read())
tokenmill.extend(data["texts"] * 2, "0/tok", add=20, output="extended", quiet=True)
tokenmill.prune(data["corpus"], "3/tok", vocab_size=900, output="pruned", quiet=True)
"""
STEPS = """
from tokenmill.spec.reading import read_spec
result = []
for raw in data["specs"]:
    loaded = read_spec(raw, "this").in_library()
    result.append([library.split_words(loaded, text) for text in data["texts"]])
    result.append([[token.id for token in loaded.model.tokenize(text)] for text in data["texts"]])
    result.append([loaded.decode(list(text.encode())) for text in data["texts"]])
"""
OFFSETS = """
from tokenmill.spec.reading import read_spec
result = []
for number, raw in enumerate(data["specs"]):
    loaded = read_spec(raw, "this").in_library()
    for at, text in enumerate(data["texts"][number % 3 :: 3]):
        loaded.encode_special_tokens = at % 3 == 0
        encoding = loaded.encode(text, add_special_tokens=False)
        result.append([number, text, encoding.ids, encoding.tokens, encoding.offsets])
"""
ATTEMPT = """
def attempt(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except tokenmill.TokenmillError as error:
        return str(error)
"""
BEGIN_JOBS = """
import pickle
from unittest import mock
from tokenmill.counts.counts import get_settings
from tokenmill.store.output import OutputFolder
from tokenmill.tokenizer.tokenizer import get_spec

stop = tokenmill.TokenmillError("stopped")
for like in ("unigram", "gpt2"):
    tokenizer = tokenmill.train("a.jsonl", like=like, vocab_size=300, output=f"{like}/tok")
    tokenmill.tokenize("a.jsonl", f"{like}/tok", f"{like}/store")
    (counts := tokenmill.count("a.jsonl", like=like)).save(f"{like}/counts.parquet")
    with mock.patch.object(OutputFolder, "finish", autospec=True, side_effect=stop) as finish:
        assert attempt(tokenmill.tokenize, "a.jsonl", f"{like}/tok", f"{like}/stopped") == "stopped"
    with open(f"{like}/sent", "wb") as file:
        pickle.dump((get_spec(tokenizer), finish.call_args.args[0].settings, get_settings(counts)), file)
result = None
"""
CONTINUE_JOBS = """
import pickle
from tokenmill.counts.job import _CountTask
from tokenmill.execution.resources import Resources
from tokenmill.store.job import encoder_for

result = {}
for like in ("unigram", "gpt2"):
    tok, store, counts = f"{like}/tok", f"{like}/store", tokenmill.Counts.load(f"{like}/counts.parquet")
    tokenmill.tokenize("b.jsonl", tok, f"{like}/other")
    with open(f"{like}/sent", "rb") as file:
        spec, settings, words = pickle.load(file)
    both = tokenmill.Corpus(f"{like}/counts.parquet", "b.jsonl")
    result[like] = {
        "reuse": attempt(tokenmill.tokenize, "a.jsonl", tok, store),
        "append": attempt(tokenmill.tokenize, tokenmill.Corpus("a.jsonl", "b.jsonl"), tok, store, append=True),
        "resume": attempt(tokenmill.tokenize, "a.jsonl", tok, f"{like}/stopped"),
        "copy": attempt(tokenmill.Tokens.open(store, f"{like}/other").save, f"{like}/copy", copy=True),
        "add counts": attempt(lambda: counts + tokenmill.count("b.jsonl", like=like)),
        "train on counts": attempt(tokenmill.train, counts, like=like, vocab_size=300),
        "train on both": attempt(
            tokenmill.train, both, like=like, vocab_size=300, weights=[1, 2]
        ),
        "encode on a worker": attempt(encoder_for, spec, settings, Resources.of()),
        "count on a worker": attempt(lambda: _CountTask(words, None)._pipeline),
    }
"""
REFUSALS = """
def use(raw):
    with open("tokenizer.json", "w") as file:
        json.dump(raw, file)
    tokenmill.train(["some text"], like="tokenizer.json", vocab_size=300, quiet=True)

blank = tokenizers.Tokenizer(tokenizers.models.BPE())
result = {
    "train_from_iterator": attempt(tokenmill.train_from_iterator, blank, ["some text"]),
}
result |= {name: attempt(use, raw) for name, raw in data["specs"].items()}
"""


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    """Runs a script, which turns `data` into `result`, in `folder` with one major version."""
    path = link_tokenizers_1(tmp_path_factory.mktemp("path"))

    def run_script(major, script, data, folder):
        folder.mkdir(exist_ok=True)
        head = "import json, sys, tokenizers, tokenmill\nfrom tokenmill.spec import library"
        program = f"{head}\nassert library.VERSION[0] == '{major}'\ndata = json.load(sys.stdin)\n{ATTEMPT}{script}"
        places = [str(path)] * major + [os.environ.get("PYTHONPATH", "")]
        options = {"input": json.dumps(data), "cwd": folder, "env": {"PYTHONPATH": os.pathsep.join(places)}}
        return json.loads(
            run("-c", f"{program}\nprint(json.dumps(result))", command=[sys.executable], **options).stdout
        )

    return run_script


def test_jobs_write_the_same_bytes(beside, tmp_path):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [*stdlib_documents(60_000), *TEXTS, *TEXTS[::3]])
    uncompiled = p.make_spec(p.replace(r"(\d)\1", "#", kind="Regex"), p.split(r"(?<=ab)c|\w+"), model=BYTES)
    (tmp_path / "uncompiled.json").write_text(json.dumps(uncompiled))
    unloadable = p.make_spec(STRIP, p.sequence("pretokenizers", p.split("a"), p.metaspace("first")), model=BYTES)
    (tmp_path / "unloadable.json").write_text(json.dumps(unloadable))
    bases = ["llama3", "mistral", "bert", "unigram", *map(str, sorted(tmp_path.glob("*.json")))]
    data = {"corpus": str(corpus), "texts": TEXTS, "bases": bases}
    results, files = [], []
    for major in (0, 1):
        results.append(beside(major, JOBS, data, folder := tmp_path / str(major)))
        made = [*folder.rglob("tokenizer*.json"), *folder.rglob("*.bin"), *folder.rglob("*.idx")]
        files.append({path.relative_to(folder): path.read_bytes() for path in made})
    assert results[0] == results[1]
    assert len(files[0]) > 50 and files[0].keys() == files[1].keys()
    assert [name for name in files[0] if files[0][name] != files[1][name]] == []


def test_each_step_gives_the_same_words(beside, tmp_path):
    stages = [(step, None) for step in p.NORMALIZERS] + [(None, step) for step in p.PRE_TOKENIZERS]
    stages += [(None, facts["pre_tokenizer"]) for facts in p.PUBLISHED.values()]
    specs = [p.make_spec(*each, model=BYTE_LEVEL if "ByteLevel" in str(each) else BYTES) for each in stages]
    data = {"specs": specs, "texts": list(filter(None, TEXTS))[:25]}
    assert beside(1, STEPS, data, tmp_path) == beside(0, STEPS, data, tmp_path)


def make_models(is_byte_level):
    """Each way in which a model makes tokens of a word, and deals with a character that it lacks."""
    pieces = ["<unk>", *(BYTE_CHARACTERS if is_byte_level else "abes<>▁ é中"), "ab", "abe"]
    merges, marked = [["a", "b"], ["ab", "e"]], [*pieces, *(f"##{piece}" for piece in pieces)]
    scored = [(piece, -1.0) for piece in [*pieces, "5'"]]
    models = [
        Bpe(vocab=number_tokens(pieces), merges=merges),
        Bpe(vocab=number_tokens(pieces), merges=merges, unk_token="<unk>", ignore_merges=True),
        Bpe(vocab=number_tokens(pieces[:-9]), unk_token="<unk>", fuse_unk=True),
        Bpe(vocab=number_tokens([*pieces, "\t"]), merges=merges, unk_token="<unk>", fuse_unk=True),
        Bpe(vocab=number_tokens([*pieces, *BYTE_TOKENS]), merges=merges, byte_fallback=True),
        Bpe(vocab=number_tokens(marked), merges=[["a", "##b"]], unk_token="<unk>", continuing_subword_prefix="##"),
        WordPiece(vocab=number_tokens(marked), unk_token="<unk>"),
        Unigram(0, scored),
        Unigram(0, [*scored, *((token, -1.0) for token in BYTE_TOKENS)], byte_fallback=True),
    ]
    return [model.to_json() for model in models]


def test_offsets_are_those_of_0x(beside, tmp_path):
    """For every published pipeline, for real vocabularies, and for random steps, many of which 1.0 cannot load."""
    rng = random.Random(0)
    specs = [json.loads(hub_file(name).read_bytes()) for name in (T5, BERT_UNCASED)]
    for facts in p.PUBLISHED.values():
        suffix = facts["model"].get("end_of_word_suffix")
        tokens = [*BYTE_CHARACTERS] if "ByteLevel" in str(facts) else ["a", "▁", *BYTE_TOKENS]
        tokens += [token + suffix for token in tokens if suffix] + [facts["model"].get("unk_token") or "<s>"]
        model = facts["model"] | {"vocab": number_tokens(tokens), "merges": []}
        specs.append(p.make_spec(facts.get("normalizer"), facts["pre_tokenizer"], [p.added("<s>")], model))
    for number in range(80):
        stages = p.random_components(rng)
        stages[0]["normalizers"] += [specs[0]["normalizer"]] * (number % 10 == 0)
        added = [p.added(text, **{flag: rng.random() < 0.4 for flag in FLAGS}) for text in ("<s>", "ab", "x y")]
        spec = p.make_spec(*stages, added, rng.choice(make_models("ByteLevel" in str(stages))))
        specs.append(spec | {"post_processor": rng.choice([None, p.byte_level(), p.byte_level(prefix=True)])})
    texts = [text[:100] for text in TEXTS[:15]] + ["".join(rng.choices(AWKWARD, k=12)) for _ in range(60)]
    texts += ["ﬁ<unk>\n</s>b 's<unk> ﬁ<0x41>ﬁ"] * 3
    results = [beside(major, OFFSETS, {"specs": specs, "texts": texts}, tmp_path) for major in (0, 1)]
    for expected, found in zip(*results, strict=True):
        assert found == expected, {key: str(value)[:400] for key, value in specs[expected[0]].items()}


def test_each_version_keeps_its_own_unicode_tables_in_one_cache(beside, tmp_path):
    """U+061D is punctuation since Unicode 14, which only 1.0 knows. Ids follow the library that is installed."""
    script = "from tokenmill.pretokenize.unicode import *\nresult = contains(punctuation(), data).tolist()"
    answers = [beside(major, script, [ord("!"), 0x61D], tmp_path) for major in (0, 1, 0)]
    assert answers == [[True, False], [True, True], [True, False]]


def test_no_store_or_count_mixes_the_tables_of_two_versions(beside, tmp_path):
    """The tokenizer "unigram" has NFKC, under which only 1.0 rewrites ㋿. The words of "gpt2" are the same in both."""
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [f"some text {name} a b"] * 3)
    beside(0, BEGIN_JOBS, None, tmp_path)
    before = (tmp_path / "unigram" / "store" / "manifest.json").read_bytes()
    said = beside(1, CONTINUE_JOBS, None, tmp_path)
    assert set(said["gpt2"].values()) == {None}
    assert b"unicode_tables" not in (tmp_path / "gpt2" / "store" / "manifest.json").read_bytes()
    assert (tmp_path / "unigram" / "store" / "manifest.json").read_bytes() == before
    assert [said["unigram"].pop(name) for name in ("reuse", "train on counts")] == [None, None]
    for name, refusal in said["unigram"].items():
        assert "different Unicode tables (tokenizers 0.x" in refusal, name
    assert "pip install 'tokenizers<1'" in said["unigram"]["append"]


def test_what_recorded_no_tables_was_made_with_0x():
    assert not describe_difference(None, None) and not describe_difference(None, "0.x aa", "0.x aa")
    assert describe_difference(None, "1.x aa") and describe_difference("0.x aa", None, "0.x bb")


def test_what_needs_0x_says_so(beside, tmp_path):
    patterns = ["[[:alpha:]]+", "(?m:.)", "a{2}?", "(?i:x|(?:y|st))", "(?i)ß", "[a~~b]", r"(?i:\p{Lu})", r"\p{Word}"]
    stages = {library.quote_pattern(pattern): (None, p.split(pattern)) for pattern in patterns}
    data = {"specs": {name: p.make_spec(*each, model=BYTES) for name, each in stages.items()}}
    for name, refusal in beside(1, REFUSALS, data, tmp_path).items():
        assert name in refusal and "pip install 'tokenizers<1'" in refusal


def test_defaults_are_filled_in_as_0x_does():
    """On old files, on steps that leave out all that they may, and on every type of step with its keys reversed."""
    specs = [json.loads(hub_file(name).read_bytes()) for name in ("openai-community/gpt2", "google-t5/t5-small")]
    specs = [spec | {"model": BYTES} for spec in specs]
    bare = [{"type": "Punctuation"}, {"type": "FixedLength"}, {"type": "Metaspace", "replacement": "_"}]
    specs.append({"model": BYTES, "pre_tokenizer": p.sequence("pretokenizers", *bare)})
    full = p.in_library(
        p.make_spec(p.sequence("normalizers", *p.NORMALIZERS), p.sequence("pretokenizers", *p.PRE_TOKENIZERS))
    )
    names = "BPEDecoder", "ByteFallback", "ByteLevel", "CTC", "Fuse", "Metaspace", "Strip", "WordPiece"
    decoders, processors, ends = tokenizers.decoders, tokenizers.processors, [("b", 1), ("a", 0)]
    full.decoder = decoders.Sequence([decoders.Replace("a", "b"), *(getattr(decoders, name)() for name in names)])
    template = processors.TemplateProcessing("b $A a", special_tokens=ends)
    others = processors.BertProcessing(*ends), processors.RobertaProcessing(*ends), processors.ByteLevel()
    full.post_processor = processors.Sequence([template, *others])
    full.enable_padding()
    full.enable_truncation(9)
    specs.append(json.loads(full.to_str(), object_pairs_hook=lambda pairs: dict(reversed(pairs))))
    for spec in specs:
        filled, saved = fill_defaults(spec), library.describe(library.load(spec))
        ours, theirs = (json.dumps(Spec.parse(each | {"added_tokens": []}).to_json()) for each in (filled, saved))
        assert ours == theirs
