"""Rewrites the end of docs/reference.md from the command's parser. Usage: python tools/write_reference.py

Each flag is described once: with the first command that takes it, or among the reading and running flags.
"""

import argparse
import re
import textwrap
from pathlib import Path

from tokenmill.cli import flags

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MARKER = "<!-- tools/write_reference.py generates the rest. -->\n"
WIDTH = 120


def list_flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """The flags by their line in the reference, so that two with one name and different meanings stay apart."""
    found = {}
    for action in parser._actions:
        if action.option_strings and action.dest != "help":
            spelling = " ".join(filter(None, ["/".join(action.option_strings), action.metavar]))
            meaning = re.sub(r"--[\w-]+|'\\\S+'|\ba\.b\b|\ba\[\]", r"`\g<0>`", action.help % {})
            found[f"- `{spelling}`: {meaning}"] = action
    return found


def list_shared_flags() -> dict[str, dict[str, argparse.Action]]:
    reading, running = flags.Parser(), flags.Parser()
    flags._reading(reading)
    flags._running(running, cluster=False)
    flags._reporting(running)
    return {"reading": list_flags(reading), "running": list_flags(running)}


def format_usage(name: str, command: argparse.ArgumentParser) -> str:
    words = ["tokenmill", name]
    for action in command._actions:
        value = {"+": "{}...", "*": "[{}...]"}.get(action.nargs, "{}").format(action.metavar)
        if action.required or not action.option_strings:
            words += [*action.option_strings[:1], value]
    return " ".join(words)


def describe_commands() -> str:
    shared, described, lines = list_shared_flags(), set(), []
    for name, command in flags.parsers()[1].items():
        own = {line: action for line, action in list_flags(command).items() if "-o" not in action.option_strings}
        others = []
        for group, members in shared.items():
            if members.keys() <= own.keys():
                others.append(f"the {group} flags")
                own = {line: action for line, action in own.items() if line not in members}
        known = described.union(*shared.values())
        repeated = [action for line, action in own.items() if line in known and not action.required]
        others[:0] = [f"`{action.option_strings[0]}`" for action in repeated]
        new = [line for line in own if line not in known]
        described.update(new)
        about = f"`{format_usage(name, command)}`: {command.description}"
        others += ["these"] if new else []
        listed = f"{', '.join(others[:-1])} and {others[-1]}" if others[1:] else others[0]
        lines += ["", f"### {name}", "", f"{about} It takes {listed}{':' if new else '.'}"]
        lines += ["", *new] if new else []
    for group, members in shared.items():
        lines += ["", f"### {group.title()} flags", "", *members]
    wrapper = textwrap.TextWrapper(WIDTH, break_long_words=False, break_on_hyphens=False)
    return "".join(wrapper.fill(line).replace("\n", "\n  " if line[:1] == "-" else "\n") + "\n" for line in lines)


def render_page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER + describe_commands()


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
