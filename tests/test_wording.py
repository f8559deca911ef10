import pytest

import tokenmill
from tokenmill import errors


@pytest.fixture
def from_python():
    errors.use_flags(False)
    yield
    errors.use_flags()


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("give --memory 1312M, or --max-words 500; so", "give memory='1312M', or max_words=500; so"),
        ("raise --vocab-size to at least 9", "raise vocab_size= to at least 9"),
        ("the file's end: pass --on-error skip to keep it", "the file's end: pass on_error='skip' to keep it"),
        ("pass --no-header or --overwrite.", "pass no_header=True or overwrite=True."),
        ("use --eos-token TOKEN or --no-eos", "use eos=TOKEN or eos=False"),
        ("pass --column 'a --b' (--encoding utf-16-le)", "pass column='a --b' (encoding='utf-16-le')"),
        ("the token ' --add 3' in a--b, --c.txt: run `tokenmill count --like bert`", None),
    ],
)
def test_flags_become_keywords_and_other_text_stays(from_python, written, shown):
    assert errors.for_caller(written) == (shown or written)


def test_errors_and_notes_speak_to_a_python_caller(from_python, capsys):
    with pytest.raises(tokenmill.TokenmillError, match="raise vocab_size= to at least 258"):
        tokenmill.train(["text"], vocab_size=5)
    tokenmill.train(["text"], like="mistral", vocab_size=300)
    said = capsys.readouterr().err
    assert "split='pipeline' lifts" in said and "--" not in said


def test_an_unknown_keyword_lists_the_jobs_own_options():
    with pytest.raises(tokenmill.TokenmillError, match=r"count has no option 'lik'; did you mean 'like'.*column"):
        tokenmill.count(["text"], lik="gpt2")
    with pytest.raises(tokenmill.TokenmillError, match=r"tokenize has no option 'eos_token'.* bos, eos, .*column"):
        tokenmill.tokenize(["text"], "tok/", "out/", eos_token="</s>")
