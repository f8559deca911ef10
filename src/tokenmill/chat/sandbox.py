"""Jinja's sandbox with the settings, filters and globals that transformers gives a chat template."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_VERDICTS = 1024

_MESSAGE_KEYS = frozenset(("role", "content", "tool_calls", "reasoning_content"))  # No dict has such an attribute.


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


class _Dict:
    """What a template needs of `dict`, without the class itself."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _Compiler(CodeGenerator):
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        """Compiles `message.role` as `message["role"]`. The sandbox tries both forms, the written one first."""
        if node.attr in _MESSAGE_KEYS:
            self.visit(nodes.Getitem(node.node, nodes.Const(node.attr), node.ctx, lineno=node.lineno), frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        """No tag here makes this node. `tracing.py` adds it, to have its tuple yielded among the printed strings."""
        self.writeline("yield ", node)
        self.visit(node.node, frame)


class Sandbox(ImmutableSandboxedEnvironment):
    """`now` is the time that templates see. Every attribute, item and call goes through Jinja's own checks."""

    code_generator_class = _Compiler

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals["strftime_now"] = lambda format: now.strftime(format)
        self.globals.update(raise_exception=_raise_exception, dict=_Dict())
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's own verdict, which goes by the type and the name alone, and so is asked once for each."""
        if (is_safe := self._verdicts.get((type(obj), attr))) is None:
            is_safe = super().is_safe_attribute(obj, attr, value)
            if len(self._verdicts) < MAX_VERDICTS:
                self._verdicts[type(obj), attr] = is_safe
        return is_safe


def _to_json(
    x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, it does not escape HTML."""
    return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
