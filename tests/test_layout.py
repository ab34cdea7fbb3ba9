"""Rules for the source, beside those that `lint-imports` checks."""

import ast
from graphlib import TopologicalSorter
from importlib import import_module

import grimp
import pytest

import blt
from blt.config.plugins import target_of
from blt.models.build import MODEL_KINDS
from blt.patching.base import PatcherConfig
from tests.commands import ROOT


def subclasses(cls):
    return {
        each for child in cls.__subclasses__() for each in (child, *subclasses(child)) if not target_of(each)
    }


@pytest.mark.parametrize("package", ["training", "cli", "inference", "generation", "evaluation", "reports"])
def test_what_uses_models_and_patchers_names_none_of_them(package):
    import_module("blt.patching.kinds")
    classes = {
        cls.__name__
        for base in (blt.Model, blt.ModelConfig, blt.Patcher, PatcherConfig)
        for cls in subclasses(base)
    }
    assert {"BLT", "TokenLMConfig", "EntropyPatcher", "SpaceConfig"} <= classes
    for file in (ROOT / "blt" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            assert not {getattr(node, field, None) for field in ("id", "attr", "name")} & classes, file
            if isinstance(node, ast.Compare) and "kind" in ast.unparse(node):
                assert not any(f"'{kind}'" in ast.unparse(node) for kind in MODEL_KINDS), file


def test_no_file_is_in_an_import_circle():
    """Imports within functions and for type checking count too."""
    graph = grimp.build_graph("blt", cache_dir=None)
    order = TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules})
    assert len(list(order.static_order())) == len(list((ROOT / "blt").rglob("*.py")))


def test_only_the_naming_of_classes_asks_where_one_comes_from():
    """Parts are told apart by what they declare. Lightning's own callbacks are told apart from a user's."""
    asking = {file.name for file in (ROOT / "blt").rglob("*.py") if "__module__" in file.read_text()}
    assert asking == {"plugins.py", "lightning_internals.py"}
