"""The `tokenmill` command. Each subcommand parses its flags and makes one library call, which checks their values."""

import json
import re
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import tokenmill
from tokenmill import process
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.terminal import describe, printable

Summary = dict[str, Any]

FAILURE, USAGE = 1, 2
_READING = ("column", "documents", "separator", "encoding", "on_error")
_ESCAPE = re.compile(r"\\([\\nrtfv0]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")

app = typer.Typer(
    help="From a huge corpus of long documents to a tokenizer and to training-ready token blocks.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _valued(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


def _output(metavar: str, text: str) -> Any:
    return Option("--output", "-o", metavar=metavar, help=text)


Sources = Annotated[list[str], Argument(metavar="CORPUS", help="Files, folders, globs or URLs; - is standard input.")]
TokenizerName = Annotated[str, _valued("T", "A tokenizer's folder, its tokenizer.json, or a Hub id.")]
TokenizerFolder = Annotated[str, _output("DIR", "The folder to save the tokenizer in.")]
Like = Annotated[
    str | None,
    _valued("BASE", "llama3 (default), gpt2, o200k, qwen2, llama2, mistral, gemma, bert, unigram, a path or a Hub id."),
]
Special = Annotated[list[str] | None, _valued("TOKEN", "A further special token. May be repeated.")]
Split = Annotated[str | None, _valued("auto|pipeline", "auto (default) adds word rules where the base has none.")]
WorkDir = Annotated[str | None, _valued("DIR", "Where to keep work in progress. Default: the user's cache.")]

Column = Annotated[str | None, _valued("NAME", "The text column; a.b reaches inside. Default: found.")]
Documents = Annotated[str | None, _valued("file|line", "What a document is in plain text. Default: file.")]
Separator = Annotated[str | None, _valued("TEXT", r"What parts documents in plain text, such as '\n\n'.")]
Encoding = Annotated[str | None, _valued("NAME", "The files' encoding. Default: UTF-8, or as a BOM says.")]
OnError = Annotated[str | None, _valued("fail|skip", "What to do with a bad row. Default: fail.")]

Threads = Annotated[int | None, _valued("N", "Default: all cores.")]
Memory = Annotated[str | None, _valued("SIZE", "The budget, such as 2G. Default: from the machine.")]
Cluster = Annotated[str | None, _valued("ADDRESS", "A Dask scheduler to run on.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
Quiet = Annotated[bool, Option("--quiet", help="Show errors only.")]
AsJson = Annotated[bool, Option("--json", help="Print the summary as JSON on stdout.")]


@app.callback(invoke_without_command=True)
def _without_command(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False
) -> None:
    if version:
        print(f"tokenmill {tokenmill.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(USAGE)


@app.command()
def train(
    corpus: Sources,
    output: TokenizerFolder,
    like: Like = None,
    vocab_size: Annotated[int, _valued("N", "The number of tokens, special ones included.")] = 32_768,
    special: Special = None,
    split: Split = None,
    min_frequency: Annotated[int, _valued("N", "Merge no pair that is rarer than this.")] = 0,
    max_token_length: Annotated[int | None, _valued("N", "The longest token to learn.")] = None,
    max_words: Annotated[int | None, _valued("N", "Past this many distinct words, sample the rare ones.")] = None,
    work_dir: WorkDir = None,
    column: Column = None,
    documents: Documents = None,
    separator: Separator = None,
    encoding: Encoding = None,
    on_error: OnError = None,
    threads: Threads = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer on a corpus, or on counts saved by `count`."""
    options = _library_options(locals())
    _run(lambda: tokenmill.train(**_with_corpus(options)).summary, quiet, as_json)


@app.command()
def count(
    corpus: Sources,
    output: Annotated[str, _output("FILE.parquet", "The file to save the counts in.")],
    like: Like = None,
    special: Special = None,
    split: Split = None,
    work_dir: WorkDir = None,
    column: Column = None,
    documents: Documents = None,
    separator: Separator = None,
    encoding: Encoding = None,
    on_error: OnError = None,
    threads: Threads = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Count a corpus's words once, to train any size from them."""
    options = _library_options(locals())
    _run(lambda: tokenmill.count(**_with_corpus(options)).summary, quiet, as_json)


@app.command()
def extend(
    corpus: Sources,
    output: TokenizerFolder,
    tokenizer: TokenizerName,
    add: Annotated[int, _valued("N", "The number of tokens to add.")],
    column: Column = None,
    documents: Documents = None,
    separator: Separator = None,
    encoding: Encoding = None,
    on_error: OnError = None,
    threads: Threads = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Add tokens to a tokenizer, keeping its ids."""
    options = _library_options(locals())
    _run(lambda: tokenmill.extend(**_with_corpus(options)).summary, quiet, as_json)


@app.command()
def tokenize(
    corpus: Sources,
    out: Annotated[str, _output("DIR", "The folder or URL of the token store.")],
    tokenizer: TokenizerName,
    bos: Annotated[bool | None, Option(help="Start each document with BOS. Default: as the tokenizer does.")] = None,
    eos: Annotated[bool | None, Option(help="End each document with EOS. Default: yes.")] = None,
    bos_token: Annotated[str | None, _valued("TOKEN", "The token to use as BOS.")] = None,
    eos_token: Annotated[str | None, _valued("TOKEN", "The token to use as EOS.")] = None,
    parse_special: Annotated[
        bool, Option("--parse-special", help="Turn a special token's spelling in the text into its id.")
    ] = False,
    column: Column = None,
    documents: Documents = None,
    separator: Separator = None,
    encoding: Encoding = None,
    on_error: OnError = None,
    threads: Threads = None,
    memory: Memory = None,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Encode a corpus into a store that yields blocks of any size."""
    options = _library_options(
        locals(), bos=_marker("bos", bos, bos_token), eos=_marker("eos", eos, eos_token), bos_token=None, eos_token=None
    )
    _run(lambda: tokenmill.tokenize(**_with_corpus(options)).summary, quiet, as_json)


@app.command()
def export(
    source: Annotated[str, Argument(metavar="DIR", help="A token store or a tokenizer.")],
    out: Annotated[str, _output("OUT", "Where to write.")],
    to: Annotated[
        str,
        _valued("FORMAT", "Tokens: arrow, megatron, nanotron, llmc, nanogpt. A tokenizer: sentencepiece, tiktoken."),
    ],
    block_size: Annotated[int | None, _valued("N", "Write blocks of this many tokens, not documents.")] = None,
    packing: Annotated[str | None, _valued("concat|best-fit|document", "How to fill blocks. Default: concat.")] = None,
    last: Annotated[str | None, _valued("drop|pad", "What to do with a partial block. Default: drop.")] = None,
    threads: Threads = None,
    memory: Memory = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Write a token store or a tokenizer in another tool's format."""
    options = _library_options(locals())

    def job() -> Summary:
        from tokenmill.jobs.export import export

        return export(**options)

    _run(job, quiet, as_json)


@app.command()
def compare(
    tokenizers: Annotated[
        list[str], Argument(metavar="TOKENIZER", help="Folders, files or Hub ids. The first is the baseline.")
    ],
    corpus: Annotated[
        list[str], Option("--on", metavar="CORPUS", help="A file, folder, quoted glob or URL. May be repeated.")
    ],
    html: Annotated[str | None, _valued("FILE", "Also write a page with charts and coloured passages.")] = None,
    column: Column = None,
    documents: Documents = None,
    separator: Separator = None,
    encoding: Encoding = None,
    on_error: OnError = None,
    threads: Threads = None,
    memory: Memory = None,
    overwrite: Overwrite = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Show which of several tokenizers suits a corpus best."""
    options = _library_options(locals())

    def job() -> Summary:
        given = _with_corpus(options)
        return tokenmill.compare(given.pop("tokenizers"), on=given.pop("corpus"), **given)

    def table(summary: Summary) -> str:
        from tokenmill.comparison.table import render_table

        return render_table(summary)

    _run(job, quiet, as_json, table)


@app.command()
def info(
    path: Annotated[str, Argument(metavar="PATH", help="A tokenizer, a counts file or a token store.")],
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """Describe a tokenizer, a counts file or a token store."""

    def job() -> Summary:
        from tokenmill.jobs.info import info

        return info(path, quiet=quiet)

    _run(job, quiet, as_json, describe)


def main() -> NoReturn:
    process.prepare()
    try:
        status = app(prog_name="tokenmill", standalone_mode=False) or 0
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "tokenmill")
        status = _complain(f"{error.format_message().rstrip('.')} (see '{command} --help')", USAGE)
    except (TokenmillError, OSError) as error:
        status = _complain(str(error), USAGE if isinstance(error, UsageError) else FAILURE)
    except MemoryError:
        status = _complain("out of memory; give --memory a budget that this machine can meet, and rerun", FAILURE)
    except Exception:
        traceback.print_exc()
        status = _complain("this is a fault in tokenmill; please report it with the lines above", FAILURE)
    process.leave(status)


def _run(job: Callable[[], Summary], quiet: bool, as_json: bool, show: Callable[[Summary], str] | None = None) -> None:
    summary = process.supervise(job, quiet=quiet)
    if as_json:
        print(json.dumps(summary, indent=2), flush=True)
    elif show:
        print(show(summary), flush=True)


def _complain(message: str, status: int) -> int:
    print(f"tokenmill: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status


def _library_options(flags: dict[str, Any], **changed: Any) -> dict[str, Any]:
    """A subcommand's parameters are named as the library's, so its `locals()` are the call's keywords.

    A flag that was not given is left out, so that the library's default holds.
    """
    return {name: value for name, value in (flags | changed).items() if value is not None and name != "as_json"}


def _with_corpus(options: dict[str, Any]) -> dict[str, Any]:
    """Several locations make a `Corpus`. A lone one stays a location, since it may be a counts file."""
    reading = {name: value for name, value in options.items() if name in _READING}
    others = {name: value for name, value in options.items() if name not in _READING}
    if "separator" in reading:
        reading["separator"] = _ESCAPE.sub(
            lambda found: found[0].encode().decode("unicode_escape"), reading["separator"]
        )
    sources = options["corpus"]
    if len(sources) == 1:
        return others | reading | {"corpus": sources[0]}
    return others | {"corpus": tokenmill.Corpus(*sources, **reading)}


def _marker(name: str, wanted: bool | None, token: str | None) -> bool | str | None:
    """The library's `bos` or `eos`, from its two flags."""
    if token is not None and wanted is False:
        raise UsageError(f"--no-{name} and --{name}-token contradict each other; give one of them")
    return wanted if token is None else token
