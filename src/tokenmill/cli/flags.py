"""The subcommands of `tokenmill` and their flags. Each flag is named as the library's keyword is."""

import argparse
import json
from contextlib import suppress
from typing import Any, NoReturn

from tokenmill.errors import UsageError
from tokenmill.version import __version__

_BASES = (
    "the algorithm and pipeline: llama3 (default), gpt2, o200k, qwen2, qwen3.5, deepseek, tekken, llama2, mistral, "
    "gemma, bert, bert-cased, unigram, a path, or a Hub id as NAME or NAME@REVISION"
)
_FORMATS = (
    "for tokens: arrow, megatron, megatron-bridge, olmo, nanotron, llmc, nanogpt; for their text: jsonl, parquet; "
    "for a tokenizer: sentencepiece, tiktoken, gguf"
)
_MEMORY = "the memory budget, such as 2G; default: 80%% of what the machine or its cgroup allows"
_TAKE_TEXT = ("--separator", "--special", "--pad-token", "--bos-token", "--eos-token", "--phrase")
_PARSE_SPECIAL = "--parse-special"
_SHIELD = "\0"  # No argument can hold one. In front of a value such as `---`, it keeps argparse from seeing a flag.


def _unshielded(text: str) -> str:
    return text.removeprefix(_SHIELD)


def _numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give numbers with commas between them, not {text!r}") from None


class _TemplateArgument(argparse.Action):
    """Gathers each NAME=VALUE in a dict. A value is JSON if it parses, so `false` is False and `Monday` a string."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, given: Any, flag: str | None = None) -> None:
        name, equals, value = given.partition("=")
        if not (name and equals):
            parser.error(f"{flag} takes NAME=VALUE, such as enable_thinking=false, not {given!r}")
        with suppress(ValueError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
        vars(namespace).setdefault(self.dest, {})[name] = value


class Parser(argparse.ArgumentParser):
    """A flag that is not given is left out, so that the library's default holds."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.replace(_SHIELD, '')} (see '{self.prog} --help')")

    def options_in(self, arguments: list[str]) -> dict[str, Any]:
        """Flags may stand between sources, text may start with a dash, and nothing after `--` is a flag."""
        shielded: list[str] = []
        rest, parsed = iter(arguments), []
        for argument in rest:
            flag, equals, value = argument.partition("=")
            wants_text = bool(shielded) and shielded[-1] in _TAKE_TEXT
            if argument == "--" and not wants_text:
                shielded += [_SHIELD + source for source in rest]
            elif equals and flag == _PARSE_SPECIAL and flag in self._option_string_actions:
                parsed.append(value)  # Only after `=`, since a source may follow the bare flag.
            elif equals and flag in _TAKE_TEXT:
                shielded += [flag, _SHIELD + value]
            elif wants_text and flag not in self._option_string_actions:
                shielded.append(_SHIELD + argument)
            else:
                shielded.append(argument)
        return ({"parse_special": parsed} if parsed else {}) | vars(self.parse_intermixed_args(shielded))

    def valued(self, name: str, metavar: str, text: str, **options: Any) -> None:
        self.add_argument(name, metavar=metavar, help=text, type=int if metavar == "N" else _unshielded, **options)

    def switch(self, flag: str, text: str) -> None:
        self.add_argument(flag, action="store_true", help=text)

    def output(self, name: str, metavar: str, text: str) -> None:
        self.add_argument("-o", "--output", dest=name, metavar=metavar, required=True, help=text)


def parsers() -> tuple[Parser, dict[str, Parser]]:
    """The parser of the whole command, and that of each subcommand."""
    about = "From a huge corpus of long documents to a tokenizer and to training-ready token blocks."
    top = Parser(prog="tokenmill", description=about)
    top.add_argument("--version", action="version", version=f"tokenmill {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    of_stores = (_tokenize, _import, _select, _dedup, _decontaminate, _search, _export, _show)
    for define in (_train, _count, _extend, _prune, *of_stores, _compare, _info, _compile):
        command = commands.add_parser(define.__name__[1:], help=define.__doc__, description=define.__doc__)
        define(command)
        _reporting(command)
    return top, dict(commands.choices)


def _train(command: Parser) -> None:
    """Train a tokenizer on a corpus, or on counts saved by `count`."""
    _corpus(command)
    command.output("output", "DIR", "the folder to save the tokenizer in")
    command.valued("--vocab-size", "N", "the number of tokens, special ones included; default: 32768")
    _counting(command)
    _learning(command)
    _weighting(command)
    _designing(command)
    _reading(command)
    _running(command, cluster=True)


def _count(command: Parser) -> None:
    """Count a corpus's words once, to train any size from them."""
    _corpus(command)
    command.output("output", "FILE.parquet", "the file to save the counts in")
    _counting(command)
    _reading(command)
    _running(command, cluster=True)


def _extend(command: Parser) -> None:
    """Add tokens to a tokenizer, keeping its ids."""
    command.valued("corpus", "CORPUS", "files, folders, globs or URLs; none, to add only special tokens", nargs="*")
    command.output("output", "DIR", "the folder to save the tokenizer in")
    _tokenizer(command)
    command.valued("--add", "N", "the number of tokens to add; needed with a corpus")
    command.valued(
        "--special", "TOKEN", "a special token, which counts towards --add; may be repeated", action="append"
    )
    command.valued("--chat-template", "FILE", "a Jinja template to save with the tokenizer")
    _splitting(command)
    _learning(command)
    _weighting(command)
    _reading(command)
    _running(command, cluster=True)


def _prune(command: Parser) -> None:
    """Shrink a tokenizer to the tokens that a corpus needs most."""
    _corpus(command)
    command.output("output", "DIR", "the folder to save the tokenizer in")
    _tokenizer(command)
    command.valued("--vocab-size", "N", "the number of tokens to keep, added ones included", required=True)
    _splitting(command)
    command.valued("--max-words", "N", "past this many distinct words, sample the rare ones")
    _weighting(command)
    _reading(command)
    _running(command, cluster=True)


def _tokenize(command: Parser) -> None:
    """Encode a corpus into a store that yields blocks of any size."""
    _corpus(command)
    command.output("out", "DIR", "the folder or URL of the token store")
    _tokenizer(command)
    either = argparse.BooleanOptionalAction
    command.add_argument("--bos", action=either, help="start each document with BOS; default: as the tokenizer does")
    command.add_argument("--eos", action=either, help="end each document with EOS; default: yes")
    command.valued("--bos-token", "TOKEN", "the token to use as BOS; implies --bos")
    command.valued("--eos-token", "TOKEN", "the token to use as EOS; implies --eos")
    command.switch(_PARSE_SPECIAL, "turn special tokens in text into their ids; with =TOKEN, repeatable, only those")
    command.switch("--chat", "read each row as a conversation, and store a loss mask with its ids")
    command.valued("--chat-template", "FILE", "a Jinja template to use with --chat; default: the tokenizer's")
    about = "an argument for the chat template, such as enable_thinking=false; may be repeated"
    command.valued("--template-arg", "NAME=VALUE", about, action=_TemplateArgument, dest="template_args")
    command.valued("--loss", "assistant|last|all", "the targets of a conversation; default: the assistant's turns")
    command.valued("--keep", "NAMES", "columns to store beside the ids, such as id,url,meta.score", action="append")
    command.valued("--fingerprint", "NAME", "a name for piped input, so that a rerun can resume or reuse the store")
    command.switch("--append", "encode only the files that the store lacks, and put them after its documents")
    about = "check the job, and estimate its documents, tokens, disk and time from a sample; write nothing"
    command.switch("--dry-run", about)
    _reading(command)
    _running(command, cluster=True)


def _import(command: Parser) -> None:
    """Make a store of other tools' Megatron files, without copying them."""
    command.valued("prefixes", "PREFIX", "the paths or URLs of .bin and .idx pairs, without the suffix", nargs="+")
    command.output("out", "DIR", "the folder or URL of the token store")
    _tokenizer(command)
    command.switch("--overwrite", "replace an earlier output")


def _select(command: Parser) -> None:
    """Save some documents of token stores as a view, which copies no id."""
    command.valued("stores", "STORE", "token stores or saved views, which are joined", nargs="+")
    command.output("output", "DIR", "the folder or URL to save in")
    command.valued("--where", "SQL", "take the documents for which this is true, of n_tokens and the kept columns")
    command.valued("--tokens", "COUNT", "of those, take a random sample of so many tokens, such as 100M or 20B")
    command.switch("--shuffle", "put the documents in a random order")
    command.valued("--seed", "N", "the seed of the sample and the shuffle; default: 0")
    command.switch("--copy", "write a store of its own, with no trace of the other documents")
    _running(command, cluster=False)


def _decontaminate(command: Parser) -> None:
    """Save token stores as views without the documents that hold evaluation items."""
    command.valued("stores", "STORE", "token stores or saved views; several give a subfolder each", nargs="+")
    command.output("output", "DIR", "the folder or URL to save in")
    about = "the evaluation items: files, folders, globs or URLs, to which the reading options apply"
    command.valued("--against", "CORPUS", about, nargs="+", action="extend", required=True)
    command.usage = "%(prog)s STORE [STORE ...] --against CORPUS [CORPUS ...] -o DIR [options]"
    command.valued("--ngram", "N", "remove a document that shares a run of so many words with an item; default: 13")
    _reading(command)
    _running(command, cluster=True)


def _search(command: Parser) -> None:
    """Print where a phrase occurs in the text of token stores, with its context."""
    command.valued("stores", "STORE", "token stores or saved views, which are joined", nargs="+")
    command.valued("--phrase", "TEXT", "the text to find, also across token boundaries", required=True)
    command.switch("--ignore-case", "let upper and lower case match")
    command.valued("--limit", "N", "stop after so many hits; default: find all")
    _running(command, cluster=True, writes=False)


def _dedup(command: Parser) -> None:
    """Save a view of token stores without their duplicates, and a list of what was removed."""
    command.valued("stores", "STORE", "token stores or saved views; of two duplicates, the earlier stays", nargs="+")
    command.output("output", "DIR", "the folder or URL to save in; several stores get a subfolder each")
    about = "also remove documents whose token 5-grams have this Jaccard similarity, from 0.5 to 1, such as 0.8"
    command.add_argument("--near", metavar="J", type=float, help=about)
    _running(command, cluster=True)


def _export(command: Parser) -> None:
    """Write token stores or a tokenizer in another tool's format."""
    command.valued("source", "DIR", "one or more token stores or saved views, or one saved mix or tokenizer", nargs="+")
    command.output("output", "OUT", "where to write")
    command.valued("--to", "FORMAT", _FORMATS, required=True)
    command.valued("--block-size", "N", "write blocks of this many tokens, not documents")
    command.valued("--packing", "concat|best-fit|document", "how to fill blocks; default: concat, or best-fit for chat")
    command.valued("--last", "drop|pad", "what to do with a partial block; default: drop, or pad for chat")
    command.valued(
        "--overlong", "split|truncate|drop", "for a document longer than a block; default: split, or truncate for chat"
    )
    command.add_argument("--weights", metavar="W,W", type=_numbers, help="shuffle, with such shares of the stores")
    command.valued("--seed", "N", "shuffle by this seed, which also chooses what --validation holds out")
    command.add_argument("--validation", metavar="SHARE", type=float, help="hold out such a share of the documents")
    command.valued("--tokenizer-name", "NAME", "the Hub id or path for nanotron to load; default: the export's copy")
    command.valued("--on-error", "fail|skip|replace", "for a text that cannot be given back exactly; default: fail")
    _running(command, cluster=False)


def _show(command: Parser) -> None:
    """Print a document or a block of a token store, or an item of a saved mix, as text, with where it came from."""
    command.valued("stores", "STORE", "token stores or saved views, which are joined; or a saved mix", nargs="+")
    command.valued("--document", "N", "the document to print, from 0")
    command.valued("--block", "N", "the block to print, or the item of a saved mix, from 0")
    command.valued("--block-size", "N", "the tokens in a block")
    command.valued("--packing", "concat|best-fit|document", "how to fill blocks; default: concat, or best-fit for chat")


def _compare(command: Parser) -> None:
    """Show which of several tokenizers suits a corpus best."""
    command.valued("tokenizers", "TOKENIZER", "one or more; the first is the baseline", nargs="*")
    command.valued("--on", "CORPUS", "files, folders, globs or URLs", nargs="+", action="append", required=True)
    command.usage = "%(prog)s TOKENIZER [TOKENIZER ...] --on CORPUS [CORPUS ...] [options]"
    command.valued("--by", "COLUMN|source", "report on each value of a column, or each corpus argument; default: file")
    command.valued("--html", "FILE", "also write a page with charts and coloured passages")
    _reading(command)
    _running(command, cluster=False)


def _info(command: Parser) -> None:
    """Describe a tokenizer, a counts file, a token store, a saved view or a saved mix."""
    command.valued("path", "PATH", "what an earlier command wrote, or any tokenizer")


def _compile(command: Parser) -> None:
    """Compile everything now, for an image or a shared cache, so that no job has to."""
    command.valued("--threads", "N", "the processes to compile in; default: all cores")
    command.valued("--memory", "SIZE", _MEMORY)


def _corpus(command: Parser) -> None:
    command.valued("corpus", "CORPUS", "files, folders, globs or URLs; - is standard input", nargs="+")


def _tokenizer(command: Parser) -> None:
    command.valued(
        "--tokenizer", "T", "a tokenizer's folder or file, or a Hub id as NAME or NAME@REVISION", required=True
    )


def _counting(command: Parser) -> None:
    command.valued("--like", "BASE", _BASES)
    command.valued("--special", "TOKEN", "a further special token; may be repeated", action="append")
    _splitting(command)


def _splitting(command: Parser) -> None:
    command.valued("--split", "auto|pipeline", "auto (default) adds word rules where the base has none")
    command.valued("--work-dir", "DIR", "where to keep work in progress; default: the user's cache")


def _learning(command: Parser) -> None:
    command.valued("--min-frequency", "N", "learn nothing that is rarer than this")
    command.valued("--max-token-length", "N", "the longest token to learn, inclusive")
    command.valued("--max-words", "N", "past this many distinct words, sample the rare ones")


def _weighting(command: Parser) -> None:
    command.add_argument("--weights", metavar="W,W", type=_numbers, help="each corpus argument's share of the bytes")
    command.add_argument("--alpha", metavar="POWER", type=float, help="make shares follow sizes to this power, 0 to 1")


def _designing(command: Parser) -> None:
    command.add_argument("--parity", metavar="R,R", type=_numbers, help="parity-aware BPE, with these length ratios")
    command.valued("--parity-after", "N", "the number of ordinary merges before the parity-aware ones")
    command.add_argument("--superwords", metavar="SHARE", type=float, help="the share of ids for multi-word tokens")
    command.valued("--characters", "first|compete", "how characters get ids under byte fallback; default: first")
    command.valued("--reserve", "N", "the number of spare special tokens to add")
    command.valued("--specials", "first|last", "where the special tokens' ids lie; default: first")
    command.valued("--chat-template", "FILE", "a Jinja template to save with the tokenizer")
    command.valued("--pad-token", "TOKEN", "the padding token, added if it is new")


def _reading(command: Parser) -> None:
    about = "the text column; a.b reaches inside, a[] into a list; repeat it to join several; default: found"
    command.valued("--column", "NAME", about, action="append")
    command.valued("--where", "SQL", "read only the rows that meet a condition, such as \"language = 'en'\"")
    command.switch("--no-header", "the first row of CSV or TSV is data, and columns are numbered from 1")
    command.valued("--quotes", "csv|none", "whether quotes enclose fields of CSV or TSV; default: found")
    command.valued("--documents", "file|line", "what a document is in plain text; default: file")
    command.valued("--separator", "TEXT", r"what separates documents in plain text; escapes work, as in '\n\n'")
    command.valued("--encoding", "NAME", "the files' encoding; default: UTF-8, or as a BOM says")
    command.valued("--on-error", "fail|skip|replace", "what to do with a bad row; default: fail")


def _running(command: Parser, *, cluster: bool, writes: bool = True) -> None:
    command.valued("--threads", "N", "the number of threads; default: all cores")
    command.valued("--memory", "SIZE", _MEMORY)
    if cluster:
        command.valued("--cluster", "ADDRESS", "a Dask scheduler to run on")
    if writes:
        command.switch("--overwrite", "replace an earlier output")


def _reporting(command: Parser) -> None:
    command.switch("--quiet", "show errors only")
    command.switch("--json", "print the summary as JSON on stdout")
