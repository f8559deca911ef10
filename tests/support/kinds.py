"""A small tokenizer of each kind, trained by the library, and random text in several scripts."""

import random
from functools import cache

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import tokenmill

SPECIALS = ["<unk>", "<s>", "</s>"]
EXACT = ("byte-level", "prefix space", "byte fallback", "prepend")  # Their stores hold the very text.
KINDS = (*EXACT, "unigram", "wordpiece", "word suffix")

_WORDS = """a I of the then then1 spin lock spinlock 0 1 12 123 2 x y don t été Straße İz naïve ﬁn мир Привет ΟΔΟΣ
한국어 भारत 中 文 字符 の カナ ไทย internationalization pneumonoultramicroscopicsilicovolcanoconiosis"""
WORDS = _WORDS.split()
GAPS = [*[" "] * 8, "  ", "\n", ", ", "-", "'", "_", " (", "。", " 😀 ", "\t", " " * 40, "\x1b"]


def random_text(rng, words):
    return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(words)).rstrip()


@cache
def tokenizer_of_kind(kind):
    """Those with bytes see only ASCII in training, so that their tokens cut other characters."""
    rng, options = random.Random(0), {"vocab_size": 400, "special_tokens": SPECIALS, "show_progress": False}
    texts = [random_text(rng, 2000)]
    texts += [" ".join(f"a{each} {each}a" for each in "".join(WORDS + GAPS))]
    texts += [change(text) for text in texts for change in (str.upper, str.lower)]
    tokenizer, trainer = Tokenizer(models.BPE(unk_token="<unk>")), trainers.BpeTrainer(**options)
    if kind in ("byte-level", "prefix space"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix space")
        trainer = trainers.BpeTrainer(
            **options | {"vocab_size": 380}, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
        )
    elif kind in ("byte fallback", "prepend"):
        like = "mistral" if kind == "byte fallback" else "llama2"
        return tokenmill.train(
            [text.encode("ascii", "ignore").decode() for text in texts], like=like, vocab_size=400, quiet=True
        )
    elif kind == "unigram":
        tokenizer, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options, unk_token="<unk>")
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        )
    elif kind == "wordpiece":
        tokenizer, trainer = (
            Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=999)),
            trainers.WordPieceTrainer(**options),
        )
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()]
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif kind == "word suffix":
        trainer = trainers.BpeTrainer(**options, end_of_word_suffix="</w>")
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    elif kind == "words":
        tokenizer, trainer = Tokenizer(models.WordLevel(unk_token="<unk>")), trainers.WordLevelTrainer(**options)
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    else:
        assert kind == "no spaces"
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator(texts, trainer)
    return tokenmill.Tokenizer.load(tokenizer)


def store_of(path, corpus, kind="byte-level", **options):
    options = {"bos": "<s>", "eos": "</s>", "quiet": True} | options
    return tokenmill.tokenize(corpus, tokenizer_of_kind(kind), path, **options)
