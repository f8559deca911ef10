import json

import pytest
from support.command import write_jsonl
from support.real import GPT2, hub_file

import tokenmill

pytestmark = pytest.mark.kernels


def sizes(on, **options):
    return {
        source["name"]: source["bytes"] for source in tokenmill.compare(hub_file(GPT2), on=on, **options)["sources"]
    }


def test_a_mapping_names_the_sources(tmp_path):
    path = str(write_jsonl(tmp_path / "ru.jsonl", ["привет"]))
    assert sizes({"ru": path, "en": ["hi", "you"]}) == {"ru": 12, "en": 5}
    assert sizes({"text": path}) == {"text": 12}
    with pytest.raises(tokenmill.TokenmillError, match=r"missing\.jsonl"):
        sizes({"ru": str(tmp_path / "missing.jsonl")})


def test_a_batch_of_rows_is_still_text():
    assert list(sizes({"id": [1, 2], "text": ["hi", "you"]}).values()) == [5]
    assert list(sizes({"title": "x", "body": "hello"}, column="body").values()) == [5]


def test_an_id_far_past_the_others_is_refused_where_it_needs_a_table(tmp_path):
    vocab = {"[UNK]": 0, "a": 2**31 - 1}
    model = {"vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    assert tokenmill.Tokenizer.load(tmp_path).encode("a").tolist() == [2**31 - 1]
    with pytest.raises(tokenmill.TokenmillError, match=r"up to 2,147,483,647.* 1024M allowed; give --memory \d+M"):
        tokenmill.compare(tmp_path, on=["a"], memory="1G")
    with pytest.raises(tokenmill.TokenmillError, match=r"up to 2,147,483,647.* limit"):
        tokenmill.extend(["ab"], tmp_path, add=1)


def test_tokenizers_that_cannot_fit_are_refused_with_the_budget_for_them_all():
    def named_budget(count):
        with pytest.raises(tokenmill.TokenmillError, match=r"these tokenizers .* 400M allowed; give") as caught:
            tokenmill.compare([hub_file(GPT2)] * count, on=["a"], memory="400M")
        return int(str(caught.value).split()[-1].removesuffix("M"))

    assert named_budget(24) > named_budget(12) + 12 * 20 > 400
