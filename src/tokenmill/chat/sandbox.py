"""Jinja's sandbox with the settings, filters and globals that transformers gives a chat template."""

import json
from collections.abc import Callable
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# For each type, the attributes that templates use most. The sandbox would allow each, after several slow checks.
_HARMLESS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace"}),
    LoopContext: frozenset({"index", "index0", "first", "last", "length"}),
}


class _GenerationTag(Extension):
    """Parses `{% generation %}` to a `Scope`, a node that no built-in tag makes but `autoescape`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def is_generation_tag(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Scope) and not any(isinstance(at, nodes.EvalContextModifier) for at in node.body)


class _Unprintable(Undefined):
    __str__ = Undefined._fail_with_undefined_error


def make_missing_token(name: str) -> Undefined:
    """Stands for a token such as `bos_token` that has no value. A template may test for it, but fails to print it."""
    advice = f"give its text with --template-arg {name}=TOKEN, or nothing after the = to do without"
    return _Unprintable(f"it prints {name}, which this tokenizer does not name: {advice}")


class _Namespace(Namespace):
    """Refuses names with a leading underscore, through which a template could reach Python's internals."""

    __getattribute__ = object.__getattribute__  # Jinja's own is written in Python, and slow.

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Dict:
    """What a template needs of `dict`, without the class itself."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _Compiler(CodeGenerator):
    """Reads the key of a plain dict in place, which is most of what a chat template does."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        self._read(node, None if node.attr in _DICT_ATTRIBUTES else node.attr, frame, super().visit_Getattr)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str else None
        self._read(node, key, frame, super().visit_Getitem)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        """No tag here makes this node. `tracing.py` adds it, to have its tuple yielded among the printed strings."""
        self.writeline("yield ", node)
        self.visit(node.node, frame)

    def _read(self, node: Any, key: str | None, frame: Frame, in_sandbox: Callable[[Any, Frame], None]) -> None:
        if key is None or not isinstance(node.node, nodes.Name):
            in_sandbox(node, frame)
            return
        name = frame.symbols.ref(node.node.name)
        self.write(f"({name}[{key!r}] if type({name}) is dict and {key!r} in {name} else ")
        in_sandbox(node, frame)
        self.write(")")


class Sandbox(ImmutableSandboxedEnvironment):
    """`now` is the time that templates see. The overridden methods only give Jinja's own answers sooner."""

    code_generator_class = _Compiler

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals["strftime_now"] = lambda format: now.strftime(format)
        self.globals.update(raise_exception=_raise_exception, dict=_Dict(), namespace=_Namespace)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:  # Jinja gets here by catching an AttributeError.
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _HARMLESS.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute in obj.__dict__:  # It holds only what the template put there.
            return obj.__dict__[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and function.__name__ in _HARMLESS.get(type(function.__self__), ()):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, it does not escape HTML."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
