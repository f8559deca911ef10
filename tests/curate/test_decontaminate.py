"""Decontaminating removes just the documents that a plain search for each run of words finds."""

import json
import random
import unicodedata
from collections import Counter
from itertools import accumulate

import pyarrow.parquet as pq
import pytest
from support.chat import CHATML, exchange
from support.cluster import running_cluster
from support.command import run, summary_of
from support.kinds import GAPS, KINDS, random_text, store_of, tokenizer_of_kind
from support.real import BERT_UNCASED, GPT2, T5, hub_file, mistral_model
from support.stores import make_store

import tokenmill
from tokenmill import TokenmillError
from tokenmill.curate import texts
from tokenmill.curate.decontaminate import _Matcher
from tokenmill.curate.letters import fold
from tokenmill.execution.resources import Resources
from tokenmill.text.strings import Strings

QUESTION = "Janet's hens lay 1,600 eggs per day; how many does she sell at the café's market by nightfall?"
INSTRUCTION = "Read the following question with care, think step by step, and then give only the letter of the answer."
QUARTERS = {"CJK": 4, "HIRAGANA": 2, "KATAKANA": 2, "THAI": 1}


def words_of(text):
    """Each word with its length in quarters."""
    words, is_open = [], False
    for character in unicodedata.normalize("NFKD", text).casefold():
        if unicodedata.combining(character):
            continue
        if unicodedata.category(character)[0] not in "LNM":
            is_open = False
        elif (quarters := QUARTERS.get(unicodedata.name(character).split()[0])) or not is_open:
            words.append((character, quarters or 4))
            is_open = not quarters
        else:
            words[-1] = words[-1][0] + character, 4
    return words


def letters_of(words):
    return "".join(word for word, _ in words)


def length_of(words):
    return sum(quarters for _, quarters in words) / 4


def holder(text):
    words = words_of(text)
    letters, edges = letters_of(words), {0, *accumulate(len(word) for word, _ in words)}
    return lambda run: run in letters and any(letters.startswith(run, at) and at + len(run) in edges for at in edges)


def naive_runs(items, ngram):
    """For each item, the set of its runs."""
    firsts = {letters_of(words_of(item)): item for item in reversed(items)}

    def spans(words):
        for start in range(len(words)):
            stops = (stop for stop in range(start, len(words) + 1) if length_of(words[start:stop]) >= ngram)
            if stop := next(stops, None):
                yield start, stop, letters_of(words[start:stop])

    shares = Counter(run for item in firsts.values() for run in {span[2] for span in spans(words_of(item))})
    holders = [(letters_of(words_of(item)), holder(item)) for item in items]

    def runs_of(words):
        cut = {at for start, stop, run in spans(words) if shares[run] >= 10 for at in range(start, stop)}
        if runs := {run for start, stop, run in spans(words) if cut.isdisjoint(range(start, stop))}:
            return runs
        stretches = [[]]
        for at, word in enumerate(words):
            stretches.append([]) if at in cut else stretches[-1].append(word)
        for stretch in (max(stretches, key=length_of), words):
            if length_of(stretch) >= min(5, ngram):
                run = letters_of(stretch)
                return {run} if len({letters for letters, holds in holders if holds(run)}) < 10 else set()
        return set()

    return [runs_of(words_of(firsts[letters_of(words_of(item))])) for item in items]


def naive_removals(documents, items, ngram):
    every, removals, found = naive_runs(items, ngram), [], set()
    for number, holds in enumerate(map(holder, documents)):
        shares = [sum(map(holds, runs)) / max(len(runs), 1) for runs in every]
        found |= {item for item, share in enumerate(shares) if share}
        removals += [(number, shares.index(max(shares)), max(shares))] if any(shares) else []
    return removals, sorted(found), sum(not runs for runs in every)


def random_case(seed, ngram):
    rng = random.Random(seed)
    instruction = random_text(rng, ngram + 2)
    items = [random_text(rng, rng.choice([0, 2, 4, 5, 7, ngram, 2 * ngram + 3])) for _ in range(20)]
    items += [f"{instruction} {random_text(rng, rng.randrange(2 * ngram))}" for _ in range(rng.choice([8, 13]))]
    items += [items[5].upper(), instruction]

    def disguise(item):
        pieces = item.split(" ")
        pieces = pieces[rng.choice([0, 0, 1, 4]) : len(pieces) - rng.choice([0, 0, 1, 4])]
        text = "".join(piece + rng.choice([*GAPS, ""]) for piece in pieces)
        return rng.choice([str, str.upper, str.lower])(text)

    documents = [random_text(rng, rng.choice([0, 1, 30])) for _ in range(60)]
    for at in rng.sample(range(60), 40):
        documents[at] += rng.choice([" ", " ", ""]) + disguise(rng.choice(items)) + random_text(rng, rng.randrange(4))
    half = len(items[0]) // 2
    return [*documents, items[0][:half], items[0][half:]], items


def removed_by(tokens, items, **options):
    return tokenmill.decontaminate(tokens, against=items, **options).removed()["document"].to_pylist()


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_it_removes_what_brute_force_finds(tmp_path, monkeypatch, seed):
    kind, ngram = KINDS[seed % len(KINDS)], [13, 6, 13, 2][seed % 4]
    documents, items = random_case(seed, ngram)
    if kind == "wordpiece":  # It strips the vowels of these, which makes their runs less distinct.
        documents, items = ([text.replace("भारत", "x") for text in some] for some in (documents, items))
    tokens = store_of(tmp_path, documents, kind)
    expected, found, unchecked = naive_removals(documents, items, ngram)
    assert 3 < len(expected) < len(documents)
    for window, resources in ((1 << 19, None), (7, Resources(3, 1 << 30, batch_bytes=2000))):
        monkeypatch.setattr(texts, "WINDOW_TOKENS", window)
        clean = tokenmill.decontaminate(tokens, against=items, ngram=ngram, memory=resources, quiet=True)
        table = clean.removed().to_pydict()
        assert list(zip(table["document"], table["match"], table["similarity"], strict=True)) == expected
        [summary] = clean.summary["evaluations"].values()
        assert (summary["found_rows"], summary["unchecked"]) == (found, unchecked)
        kept = [number for number in range(len(documents)) if number not in table["document"]]
        assert clean.table()["source_row"].to_pylist() == kept


@pytest.mark.kernels
def test_no_character_differs_from_its_other_cases_and_forms():
    def letters(texts):
        folded = fold(Strings.of(texts))
        return folded.letters[: folded.size].tobytes().split(b"\n")

    every = [chr(code) for code in range(0x30000) if unicodedata.category(chr(code)) not in ("Cs", "Cn", "Co")]
    every = [each for each in every if len(unicodedata.normalize("NFKD", each).encode()) <= 14]
    expected = letters(every)
    for change in (str.upper, str.lower, lambda text: unicodedata.normalize("NFKD", text)):
        assert letters(map(change, every)) == expected
    assert letters(["Stra\u00adße \ufe0f²", "İı\u200b_é"])[:2] == [b"strasse2", b"iie"]


@pytest.mark.parametrize("name", [GPT2, BERT_UNCASED, T5, "mistral"])
def test_published_tokenizers_hide_no_item(tmp_path, name):
    code = "Which set is {x | x < 3} ∩ {naïve}, for the Müller–Żak sets?"
    copies = [
        QUESTION.upper().replace("É", "E"),
        "JANETS hens lay 1600 eggs/day"[:25] + " per day,how many\ndoes she sell at",
        code,
    ]
    others = [QUESTION.replace("many", "much"), "x", ""]
    tokenizer = mistral_model() if name == "mistral" else hub_file(name)
    tokens = tokenmill.tokenize([f"See: {text}." for text in copies + others], tokenizer, tmp_path, eos=False)
    assert removed_by(tokens, [QUESTION, code]) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["words", "no spaces"])
def test_tokenizers_that_keep_no_spaces(tmp_path, kind):
    item = "the spinlock of a lock then spin the lock x y 12 of internationalization"
    tokens = store_of(tmp_path, [f"I, {item} 0", item.rpartition(" of ")[0], item.replace(" then", ",then")], kind)
    assert removed_by(tokens, [item]) == [0, 2]


def test_items_that_the_tokenizer_cannot_hold_are_named_and_remove_nothing(tmp_path, capsys):
    lost = "第1个和第2个和第3个和第4个和第5个数里哪个最大"
    tokens = tokenmill.tokenize(["1 2 3 4 5", lost, QUESTION], hub_file(T5), tmp_path, on_error="skip")
    clean = tokenmill.decontaminate(tokens, against=[QUESTION, lost])
    assert clean.removed()["document"].to_pylist() == [2]
    assert [file["unknown_characters_rows"] for file in clean.summary["evaluations"].values()] == [[1]]
    assert "1 of 2 items has mostly characters that the tokenizer has no token for: row 1" in capsys.readouterr().err


def test_a_run_has_exactly_ngram_whole_words(tmp_path):
    words = [f"w{number}" for number in range(1, 30)]
    documents = [" ".join(some) for some in (words[3:16], words[3:15], [*words[3:15], "w160"], ["xw4", *words[4:16]])]
    assert removed_by(store_of(tmp_path, documents), [" ".join(words)]) == [0]


def test_scripts_without_spaces_go_by_characters(tmp_path):
    item = "小明有三个苹果，他又买了五个苹果，现在一共有几个？"
    tokens = store_of(tmp_path, [f"题目{item[:14]}等", f"题目{item[:13]}等", f"答{' '.join(item[5:])}"])
    assert removed_by(tokens, [item]) == [0, 2]


def test_an_instruction_removes_nothing_but_its_questions_do(tmp_path, capsys):
    questions = [f"Where is town {number} on map {number}, and who built it?" for number in range(12)]
    documents = [f"{INSTRUCTION} Where is Rome?", questions[3], f"{INSTRUCTION}\n{questions[4]}", INSTRUCTION]
    items = [f"{INSTRUCTION} {question}" for question in [*questions, ""]]
    assert removed_by(store_of(tmp_path, documents), items) == [1, 2]
    said = capsys.readouterr().err
    assert "remove nothing, such as 'read the following question" in said
    assert "1 of 13 items has only text that 10 or more items share: row 12" in said


def test_copies_of_an_item_are_no_instruction(tmp_path):
    clean = tokenmill.decontaminate(store_of(tmp_path, ["a", QUESTION]), against=[QUESTION] * 50)
    assert [file["found"] for file in clean.summary["evaluations"].values()] == [50]


def test_conversations_and_special_tokens(tmp_path):
    marked = "Why does <s>this</s> come out struck through in my page?"
    rows = [exchange(*turns) for turns in (["Hi", QUESTION], ["Hi", "Ho"], ["Name five large cats now", "No"])]
    template = CHATML.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>")
    chats = tokenmill.tokenize(
        rows, tokenizer_of_kind("byte fallback"), tmp_path / "chats", chat=True, chat_template=template
    )
    sources = {"chats": chats}
    for parse_special in (False, True):
        sources[str(parse_special)] = store_of(
            tmp_path / str(parse_special), ["", marked], "byte fallback", parse_special=parse_special
        )
    clean = tokenmill.decontaminate(sources, against=[QUESTION, "Name five large cats now!", marked])
    assert [each.removed()["document"].to_pylist() for each in clean.values()] == [[0, 2], [1], [1]]


def test_a_shuffled_view_counts_in_its_own_order(tmp_path):
    tokens = store_of(tmp_path, [QUESTION, "a", "b", QUESTION])
    assert removed_by(tokens[[2, 3, 1, 3]], [QUESTION]) == [1, 3]
    assert removed_by(tokens[:0], [QUESTION]) == []


def test_a_stopped_job_goes_on_only_with_the_same_items(tmp_path, monkeypatch):
    tokens = store_of(tmp_path, [f"{tmp_path} {text}" for text in [QUESTION, INSTRUCTION] * 10])
    small, match, seen = Resources(1, 1 << 30, batch_bytes=64), _Matcher.__call__, []

    def stop_once(matcher, batch):
        seen.append(batch.first)
        if len(seen) == 12:
            raise KeyboardInterrupt
        return match(matcher, batch)

    monkeypatch.setattr(_Matcher, "__call__", stop_once)
    with pytest.raises(KeyboardInterrupt):
        removed_by(tokens, [QUESTION], memory=small)
    assert removed_by(tokens, [INSTRUCTION], memory=small) == list(range(1, 20, 2))
    assert removed_by(tokens, [QUESTION], memory=small) == list(range(0, 20, 2))
    assert len(seen) < 12 + 2 * 20


def test_a_cluster_decontaminates_and_searches(tmp_path, monkeypatch):
    documents, items = random_case(0, 13)
    tokens = store_of(tmp_path, documents, "unigram")[::-1]
    expected = removed_by(tokens, items), tokens.search("spin")
    monkeypatch.setattr(texts.Texts, "windows", None)  # Only the workers can decode now.
    with running_cluster(1) as cluster:
        assert (removed_by(tokens, items, cluster=cluster), tokens.search("spin", cluster=cluster)) == expected


def test_the_command_reports_on_each_file(tmp_path):
    other = "Name the \x1b[31m largest moon of Saturn."
    store_of(tmp_path / "store", ["a", QUESTION, "b", other, "c " * 900])
    rows = [{"q": other, "n": 0}, {"q": "Why\x1b?", "n": 1}, {"q": QUESTION, "n": 1}, {"q": other, "n": 1}]
    write_rows(tmp_path / "evals/a.jsonl", [{"q": INSTRUCTION, "n": 1}, {"q": QUESTION, "n": 0}])
    write_rows(tmp_path / "evals/b.jsonl", rows)
    write_rows(tmp_path / "evals/c.jsonl", rows[:1])
    flags = (
        "--against",
        "evals/a.jsonl",
        "evals/b.jsonl",
        "--against",
        "evals/c.jsonl",
        "--column",
        "q",
        "--where",
        "n > 0",
    )
    done = run("decontaminate", "store", *flags, "-o", "clean", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["evaluations"] == {
        "a.jsonl": {"items": 1, "found": 0, "unchecked": 0},
        "b.jsonl": {"items": 3, "found": 2, "unchecked": 1, "found_rows": [2, 3], "too_short_rows": [1]},
        "c.jsonl": {"items": 0, "found": 0, "unchecked": 0},
    }
    assert "1 of 4 items has under 5 words: row 1 of b.jsonl ('Why\\x1b?')" in done.stderr
    assert "b.jsonl: found 2 of 3 items" in done.stderr
    assert "\x1b" not in done.stderr
    assert pq.read_table(tmp_path / "clean/removed.parquet").to_pylist() == [
        {"document": document, "reason": "contaminated", "match": row, "similarity": 1, "match_source": "b.jsonl"}
        for document, row in ((1, 2), (3, 3))
    ]
    assert summary_of("info", tmp_path / "clean")["documents"] == 3


def test_items_that_come_in_fragments_and_from_several_sources(tmp_path):
    long = " ".join(f"w{number}" for number in range(3000))
    (tmp_path / "long.txt").write_text(long)
    against = tokenmill.Corpus([INSTRUCTION, ""], tmp_path / "long.txt", iter([INSTRUCTION, QUESTION]))
    tokens = store_of(tmp_path / "store", [long[-200:], QUESTION])
    clean = tokenmill.decontaminate(tokens, against=against, memory=Resources(2, 1 << 30, batch_bytes=512))
    assert [(file["items"], file.get("found_rows")) for file in clean.summary["evaluations"].values()] == [
        (2, None),
        (1, [0]),
        (2, [1]),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": ["A", "B", ""]}, "no evaluation item can be looked for, as 3 of 3 items have under 5 words"),
        ({"against": []}, "no evaluation item can be looked for, as there is none"),
        ({"against": [QUESTION], "ngram": 0}, "--ngram must be between 1 and 1,000"),
        ({"against": [QUESTION], "keep": "id"}, "leave out --keep"),
        ({"against": [QUESTION], "colum": "q"}, "there is no option 'colum'"),
        ({"against": ["a " * 2_000_000], "memory": "400M"}, "evaluation items needs more memory than the 400M"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        tokenmill.decontaminate(store_of(tmp_path, ["a"]), **options)


def test_items_that_are_tokens_are_refused(tmp_path):
    tokens = make_store(tmp_path, [[1, 2, 3]])
    with pytest.raises(TokenmillError, match="must be text, not a Tokens"):
        tokenmill.decontaminate(tokens, against=tokens)
