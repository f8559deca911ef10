"""Imports point one way: between packages in the order below, and between the modules of one package in no circle."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import tokenmill

SOURCE = Path(tokenmill.__file__).parent
LAYERS = [
    *("version", "errors", "types", "progress", "files", "jit", "text", "execution", "spec", "corpus", "pretokenize"),
    *(
        "counts",
        "models",
        "encode",
        "chat",
        "tokenizer",
        "training",
        "store",
        "curate",
        "dataset",
        "exports",
        "comparison",
    ),
    *("api", "huggingface", "__init__", "cli", "__main__"),
]


def modules():
    return {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}


def imports_of(path, known):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [name for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from known & {name.removeprefix("tokenmill.") for name in names if name.startswith("tokenmill.")}


def graph():
    found = modules()
    return {name: set(imports_of(path, found.keys())) for name, path in found.items()}


def layer_of(module):
    return LAYERS.index(module.partition(".")[0])


def test_a_package_imports_only_from_those_before_it():
    edges = [(module, other) for module, imported in graph().items() for other in imported]
    assert ("api.train", "errors") in edges
    assert [(module, other) for module, other in edges if layer_of(other) > layer_of(module)] == []


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(graph()).static_order()) == set(modules())


def test_only_the_library_modules_import_tokenizers():
    """So that no other module depends on its major version."""
    importing = re.compile(r"(?m)^\s*(import|from) tokenizers\b")
    users = {name for name, path in modules().items() if importing.search(path.read_text())}
    assert users == {"spec.library", "spec.library_v1"}
    assert [name for name, imported in graph().items() if "spec.library_v1" in imported] == ["spec.library"]
