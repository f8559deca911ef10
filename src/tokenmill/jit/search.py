"""Finds kernels: all of the package's, or those that a job may come to call. No list of them is kept by hand."""

import dis
import pkgutil
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tokenmill.jit.kernels import Kernel
from tokenmill.jit.source import Source, names_in

_PACKAGE = "tokenmill"
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_MAX_ITEMS = 64  # Of one list or dict. A longer one holds data, or more of the same.


def all_kernels() -> list[Kernel]:
    """Imports only the modules that use the decorator, since others may need an optional library."""
    found: dict[Kernel, None] = {}
    for module in pkgutil.walk_packages(import_module(_PACKAGE).__path__, f"{_PACKAGE}."):
        spec: Any = module.module_finder.find_spec(module.name, None)
        if "\n@kernel\n" in spec.loader.get_source(module.name):
            values = vars(import_module(module.name)).values()
            found |= dict.fromkeys(value for value in values if isinstance(value, Kernel))
    return list(found)


def kernels_behind(roots: Iterable[Any]) -> list[Kernel]:
    """The kernels that can be called from `roots`, which are functions, classes and objects.

    A function leads to the globals that it names, and an object to its attributes. A method counts if it is a root's
    own, or if some function on the way names it. An object stands for its class, whose constructor has thus made its
    choices already: a `Pipeline` leads to its own steps, while the class would lead to every step there is.

    This is an estimate. A kernel too many costs time, and one too few is compiled at its first call.
    """
    pending = list(roots)
    search = _Search({name for root in pending for name in dir(root) if not name.startswith("_")})
    while pending:
        while pending:
            pending += search.visit(pending.pop())
        pending = search.named_methods()
    return search.kernels


class _Search:
    def __init__(self, names: set[str]) -> None:
        self.kernels: list[Kernel] = []
        self._seen: dict[int, Any] = {}
        self._names = names
        self._methods: dict[str, list[tuple[type, Any]]] = {}
        self._built: set[type] = set()

    def visit(self, value: Any) -> list[Any]:
        """What `value` leads to, if it is new."""
        if isinstance(value, str | int | float | bytes) or id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if isinstance(value, Kernel):
            self.kernels.append(value)
        return [] if isinstance(value, Source) else list(self._parts_of(value))

    def named_methods(self) -> list[Any]:
        """Those not yet handed out."""
        named = [entry for name in self._methods.keys() & self._names for entry in self._methods.pop(name)]
        return [method for owner, method in named if not (owner in self._built and _constructs(method))]

    def _add_class(self, owner: type) -> None:
        for base in filter(_is_ours, owner.__mro__):
            for name, method in vars(base).items():
                if _wraps(method):
                    self._methods.setdefault(name, []).append((owner, method))
                    self._names.update([name] if name.startswith("__") else [])  # Python itself names these.

    def _parts_of(self, value: Any) -> Iterator[Any]:
        if isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            yield from self._named_by(value) if _is_ours(value) else ()
            yield getattr(value, "__wrapped__", None)
        elif isinstance(value, MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, list | tuple | dict):
            yield from islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
        elif _wraps(value):
            yield from (getattr(value, name, None) for name in ("fget", "func", "__wrapped__"))
        if _is_ours(type(value)):
            self._built.add(type(value))
            yield type(value)
            yield from getattr(value, "__dict__", {}).values()

    def _named_by(self, function: FunctionType) -> Iterator[Any]:
        names = names_in(function.__code__)
        self._names.update(names)
        for name in filter(function.__globals__.__contains__, names):
            value = function.__globals__[name]
            if isinstance(value, type) and "isinstance" in names and _is_ours(value):
                yield value if _calls(function.__code__, name) else None  # A test for a class makes no object of it.
            elif not isinstance(value, ModuleType):
                yield value
            elif value.__name__.startswith(f"{_PACKAGE}."):
                yield from map(vars(value).get, names)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # It has no value yet.
                continue


def _calls(code: CodeType, name: str) -> bool:
    """Whether the global `name` begins a call. Python marks that in the lowest bit of the instruction that loads it."""
    if name in code.co_names and bytes([_LOAD_GLOBAL, (2 * code.co_names.index(name) + 1) % 256]) in code.co_code:
        return True
    return any(_calls(constant, name) for constant in code.co_consts if isinstance(constant, CodeType))


def _is_ours(definition: Any) -> bool:
    return str(definition.__module__).startswith(f"{_PACKAGE}.")


def _wraps(value: Any) -> bool:
    """Whether it is a function, a property, or what a decorator such as `cache` makes of one."""
    return hasattr(type(value), "__get__") and type(value).__module__ in ("builtins", "functools")


def _constructs(method: Any) -> bool:
    return getattr(method, "__name__", "") in ("__init__", "__post_init__")
