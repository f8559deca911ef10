"""The `tokenmill` command. Each subcommand makes one library call, which checks the values of its flags."""

import json
import re
import sys
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import tokenmill
from tokenmill.cli import process
from tokenmill.cli.flags import parsers
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.progress import describe, printable

Options = dict[str, Any]

FAILURE, USAGE = 1, 2
_READING = ("column", "documents", "separator", "encoding", "on_error", "no_header", "quotes", "where")
_MODULES = {  # In `api`, where it is not the command's name.
    "import": "tokenize",
    "dedup": "curate",
    **dict.fromkeys(("extend", "prune"), "adapt"),
    **dict.fromkeys(("info", "show", "select"), "commands"),
}
_CHAT_SWITCH_SECONDS = 0.0005
_ESCAPE = re.compile(r"\\([\\nrtfv0]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})")


def main() -> NoReturn:
    process.prepare()
    try:
        status = _run(sys.argv[1:])
    except BrokenPipeError:
        status = FAILURE
    except (TokenmillError, OSError) as error:
        status = _complain(str(error), USAGE if isinstance(error, UsageError) else FAILURE)
    except MemoryError:
        status = _complain("out of memory; give --memory a budget that this machine can meet, and rerun", FAILURE)
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = _complain("this is a fault in tokenmill; please report it with the lines above", FAILURE)
    process.leave(status)


def _run(arguments: list[str]) -> int:
    top, commands = parsers()
    name, *rest = arguments or [""]
    if name not in commands:
        if arguments:
            top.parse_args(arguments)  # Exits with the help or the version, or complains.
        top.print_help()
        return USAGE
    options = commands[name].options_in(rest)
    as_json = options.pop("json", False)
    summary = process.supervise(partial(_call, name, options), quiet="quiet" in options)
    if as_json:
        print(json.dumps(summary, indent=2), flush=True)
    elif name == "info" or "dry_run" in options:
        print(summary if "phases" in summary else describe(summary), flush=True)  # A mix's prints as a table.
    elif name == "show":
        from tokenmill.dataset.blocks import render
        from tokenmill.dataset.mixing import format_origin

        print(*[format_origin(summary)] if "item" in summary else [], render(summary), sep="\n", flush=True)
    elif name == "search":
        from tokenmill.api.search import render_hits

        sys.stdout.writelines(f"{line}\n" for line in render_hits(summary))
        sys.stdout.flush()
    elif name == "compare":
        from tokenmill.comparison.table import render_table

        print(render_table(summary), flush=True)
    return 0


def _call(name: str, options: Options) -> Options:
    """The summary of the job `name`."""
    if "separator" in options:
        options["separator"] = _ESCAPE.sub(
            lambda found: found[0].encode().decode("unicode_escape"), options["separator"]
        )
    if "keep" in options:
        options["keep"] = ",".join(options["keep"])
    for role in ("bos", "eos"):
        if (token := options.pop(f"{role}_token", None)) is not None:
            if options.get(role) is False:
                raise UsageError(f"--no-{role} and --{role}-token contradict each other; give one of them")
            options[role] = token
    if options.get("chat"):  # One thread renders with the GIL, and the others need it for a moment between kernels.
        sys.setswitchinterval(_CHAT_SWITCH_SECONDS)
    given: list[str] = []
    if name == "compare":
        given, options["on"] = _tokenizers_and_corpus(options.pop("tokenizers", []), options["on"])
    for key in options.keys() & {"corpus", "on", "against"}:
        options[key] = _corpus(options[key], options)
    if name == "extend":
        options.setdefault("corpus", None)
    module, function = _MODULES.get(name, name), "import_files" if name == "import" else name
    job = getattr(import_module(f"tokenmill.api.{module}"), function)
    if name in ("dedup", "decontaminate"):
        job = partial(import_module("tokenmill.api.curate").curate_and_save, job)
    result = job(*given, **options)
    summary: Options = result if isinstance(result, dict) else result.summary
    return summary


def _tokenizers_and_corpus(tokenizers: list[str], groups: list[list[str]]) -> tuple[list[str], list[str]]:
    """Each `--on` takes all that follows it, as a shell's glob needs, unless no tokenizer would be left."""
    if not tokenizers:
        return [name for group in groups for name in group[1:]], [group[0] for group in groups]
    return tokenizers, [location for group in groups for location in group]


def _corpus(locations: list[str], options: Options) -> Any:
    """Several locations make a `Corpus`, which takes the reading options out of `options`."""
    if len(locations) <= 1:
        return locations[0] if locations else None
    return tokenmill.Corpus(*locations, **{name: options.pop(name) for name in _READING if name in options})


def _complain(message: str, status: int) -> int:
    print(f"tokenmill: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return status
