"""Renders a chat template once, and notes which message each part of the text was printed for.

Templates print messages in a loop. So a statement is added to the template's syntax tree at the top of each loop, which
puts a note with the loop's item among the printed strings:

    {% for message in messages %}  <note message>  <|{{ message.role }}|>{{ message.content }}<|end|>  {% endfor %}
    <note that the loop is over>

The notes print nothing and change no variable, so the text is the template's own, whatever the messages hold.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import nodes

from tokenmill.chat.sandbox import Sandbox, is_generation_tag, make_missing_token
from tokenmill.types import Json

Span = tuple[int, int]  # The start and stop of some characters.

PROMPT_SWITCH = "add_generation_prompt"
ROW_DATA = ("messages", "tools", "documents")
_BRANCHES = ("body", "elif_", "else_")


class Part(NamedTuple):
    """Text that was printed for one message. With None, it stands outside the loop over the messages."""

    message: Json | None
    start: int
    stop: int


class Trace(NamedTuple):
    text: str
    parts: list[Part]  # In order. None is empty, and neighbours have different messages.
    tagged: list[Span]  # What `{% generation %}` tags enclosed.


class TracedTemplate:
    """A compiled chat template, with `defaults` for the variables that a row need not give. Thread-safe."""

    def __init__(self, source: str, now: datetime, defaults: Json) -> None:
        sandbox = Sandbox(now)
        tree = sandbox.parse(source)
        self.has_tags = any(map(is_generation_tag, tree.find_all(nodes.Scope)))
        self.source, self.names = source, _collect_names(tree)
        self.prints_date = "strftime_now" in self.names
        self.prompt_is_fixed = _prompt_is_fixed(tree)
        tree.body = list(_instrument(tree.body, 0))
        tree.set_environment(sandbox)
        self._template = sandbox.from_string(tree)
        self._globals = dict(sandbox.globals) | {
            name: make_missing_token(name) for name in self.names if name.endswith("_token")
        }
        self._globals |= {"documents": None} | defaults

    def render(self, messages: list[Json], variables: Json, *, prompt: bool = False) -> Trace:
        """With `prompt`, the text ends with the generation prompt. Raises whatever the template does."""
        given = {**self._globals, **variables, "messages": messages, PROMPT_SWITCH: prompt}
        trace = _build_trace(self._template.root_render_func(self._template.new_context(given, shared=True)), messages)
        parts, last = trace.parts, messages[-1]
        is_left = len(parts) > 1 and parts[-1].message is None and last["role"] == "assistant" and not prompt
        if is_left and any(parts[-2].message is message for message in messages[-2:-1]):
            parts[-1] = parts[-1]._replace(message=last)  # Some take the last answer out, to print it after the loop.
        return trace


def _build_trace(output: Iterator[Any], messages: list[Json]) -> Trace:
    """`output` has the printed strings, and the notes between them:

    (depth, item)           a round begins of a loop inside `depth` others; with None, that loop is over
    (depth, items, index)   the same, where the item is `items[index]`
    ()                      a generation tag opens or closes
    """
    pieces: list[str] = []
    parts: list[Part] = []
    tags: list[int] = []
    owners: list[Json | None] = [None]  # The message of the top level, and of each loop that is running.
    owner = current = None  # The text from `start` on is `owner`'s, and `current` is the last of the owners.
    start = size = 0
    numbers: set[int] = set()  # The ids of the messages, once they are needed.
    for piece in output:
        if type(piece) is not tuple:
            if current is not owner and piece:
                if size:
                    parts.append(tuple.__new__(Part, (owner, start, size)))  # `Part()` takes twice as long.
                owner, start = current, size
            pieces.append(piece)
            size += len(piece)
        elif piece:
            item = piece[1] if len(piece) == 2 else _item_at(*piece[1:])
            del owners[piece[0] + 1 :]
            current = owners[-1]
            if type(item) is dict and "role" in item:
                # A template may loop over messages of its own making. But inside a message, such a dict is just data.
                is_message = current is None or id(item) in (numbers := numbers or set(map(id, messages)))
                current = item if is_message else current
            owners.append(current)
        else:
            tags.append(size)
    if size:
        parts.append(Part(owner, start, size))
    return Trace("".join(pieces), parts, list(zip(tags[::2], tags[1::2], strict=False)) if tags else [])


def _item_at(items: Any, index: Any) -> Any:
    return items[index] if type(items) is list and type(index) is int and 0 <= index < len(items) else None


def _make_note(*values: nodes.Expr | int | None) -> nodes.Node:
    items = [value if isinstance(value, nodes.Expr) else nodes.Const(value) for value in values]
    return nodes.ExprStmt(nodes.Tuple(items, "load")).set_lineno(1)


def _instrument(body: Iterable[Any], depth: int) -> Iterator[nodes.Node]:
    """Macros and `set` blocks get no notes: what they print is a value, which may go anywhere or nowhere."""
    for node in body:
        if isinstance(node, nodes.For) and _prints(node) and not node.recursive:
            node.body = [_make_item_note(node, depth), *_instrument(node.body, depth + 1)]
            yield from (node, _make_note(depth, None))
            continue
        if isinstance(node, nodes.If | nodes.With | nodes.Scope):
            for branch in set(_BRANCHES) & set(node.fields):
                setattr(node, branch, list(_instrument(getattr(node, branch), depth)))
        if depth and _is_prompt(node):  # Some print the prompt in the last round of their loop.
            node.body.insert(0, _make_note(0, None))
        yield from (_make_note(), node, _make_note()) if is_generation_tag(node) else (node,)


def _make_item_note(loop: nodes.For, depth: int) -> nodes.Node:
    """The note for `for message in messages`, or for `for i in range(...)` whose body reads `messages[i]`."""
    if not isinstance(loop.target, nodes.Name):
        return _make_note(depth, None)
    item = nodes.Name(loop.target.name, "load")
    for read in loop.find_all(nodes.Getitem):
        if read.arg == item and isinstance(read.node, nodes.Name) and "range" in _collect_names(loop.iter):
            return _make_note(depth, nodes.Name(read.node.name, "load"), item)
    return _make_note(depth, item)


def _prints(node: nodes.Node) -> bool:
    return node.find((nodes.Output, nodes.CallBlock, nodes.FilterBlock)) is not None  # type: ignore[arg-type]


def _is_prompt(node: nodes.Node) -> bool:
    """Whether it is an `if` that holds only when the generation prompt is wanted."""

    def needs_switch(test: nodes.Node) -> bool:
        if isinstance(test, nodes.And):
            return needs_switch(test.left) or needs_switch(test.right)
        return isinstance(test, nodes.Name) and test.name == PROMPT_SWITCH

    return isinstance(node, nodes.If) and needs_switch(node.test)


def _collect_names(node: nodes.Node) -> set[str]:
    found: Iterable[Any] = [node, *node.find_all((nodes.Name, nodes.NSRef))]
    return {at.name for at in found if isinstance(at, nodes.Name | nodes.NSRef)}


def _prompt_is_fixed(tree: nodes.Template) -> bool:
    """Whether what follows the last loop, the generation prompt included, is sure not to depend on the conversation."""
    last = max((at for at, node in enumerate(tree.body) if isinstance(node, nodes.For)), default=len(tree.body))
    loops, tail = nodes.Template(tree.body[: last + 1]), nodes.Template(tree.body[last + 1 :])
    derived, known = set(ROW_DATA), 0
    while len(derived) > known:
        known = len(derived)
        _propagate(tree, derived, under_data=False)
    return not any(map(_is_prompt, loops.find_all(nodes.If))) and derived.isdisjoint(_collect_names(tail))


def _propagate(node: nodes.Node, derived: set[str], *, under_data: bool) -> None:
    """Adds to `derived` the variables that are set from one of them, or under a condition or loop that reads one."""
    if isinstance(node, nodes.Assign | nodes.AssignBlock | nodes.Macro) and (
        under_data or derived & _collect_names(node)
    ):
        derived |= {node.name} if isinstance(node, nodes.Macro) else _collect_names(node.target)
    if isinstance(node, nodes.If):
        under_data = under_data or any(derived & _collect_names(branch.test) for branch in (node, *node.elif_))
    for child in node.iter_child_nodes():
        _propagate(child, derived, under_data=under_data or isinstance(node, nodes.For | nodes.With | nodes.Macro))
