"""book/api.md, the packages' `__all__` and the notebooks' imports must agree."""

import ast
import inspect
import pkgutil
import re
from annotationlib import Format
from functools import cached_property
from importlib import import_module
from pathlib import Path

import nbformat
import pytest

import hallucination_lens as hl

pytestmark = pytest.mark.slow  # resolving the lazy names imports torch
ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("book/*.ipynb")])
DIRECTIVE = re.compile(r"^\.\. autoapi\w+:: (\S+)(?:\n +:members: (.+))?", re.MULTILINE)
MEMBERS_BY_PATH = {
    path: re.findall(r"\w+", members)
    for path, members in DIRECTIVE.findall((ROOT / "book/api.md").read_text("utf-8"))
}


def is_documented(path):
    """Whether api.md lists `path`, or the same object as `hl.NAME`."""
    name = path.rpartition(".")[2]
    is_reexported = name in hl.__all__ and pkgutil.resolve_name(path) is getattr(hl, name)
    return path in MEMBERS_BY_PATH or (is_reexported and f"hallucination_lens.{name}" in MEMBERS_BY_PATH)


def list_library_paths(source):
    """Return the dotted path of each library function, class and constant that `source` refers to."""
    tree, path_by_name = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                path_by_name[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            path_by_name |= {
                alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names
            }
    path_by_name = {name: path for name, path in path_by_name.items() if path.startswith(hl.__name__)}

    def is_module(path):
        return inspect.ismodule(pkgutil.resolve_name(path))

    def resolve_path(node):
        if isinstance(node, ast.Name):
            return path_by_name.get(node.id)
        if isinstance(node, ast.Attribute) and (parent := resolve_path(node.value)) and is_module(parent):
            return f"{parent}.{node.attr}"
        return None

    paths = {*path_by_name.values(), *filter(None, map(resolve_path, ast.walk(tree)))}
    return {path for path in paths if not is_module(path)}


def list_parameters(function):
    return inspect.signature(function, annotation_format=Format.STRING).parameters.keys() - {"self"}


def list_documented_callables():
    """Yield the path, docstring and parameter names of each documented function, method and constructor."""
    for class_path, members in MEMBERS_BY_PATH.items():
        for path in [class_path, *(f"{class_path}.{member}" for member in members)]:
            value = pkgutil.resolve_name(path)

            has_constructor = inspect.isclass(value) and inspect.isfunction(vars(value).get("__init__"))
            if (inspect.isroutine(value) and not isinstance(value, cached_property)) or (
                has_constructor and value is not hl.Model
            ):
                yield path, inspect.getdoc(value), list_parameters(value)


def test_path_listing_follows_aliases_and_submodules():
    source = """
import hallucination_lens as lens
import hallucination_lens.utils.hashing
from hallucination_lens import stats
from hallucination_lens.stats import Bootstrap as B
lens.Sampling.samples, stats.average, hallucination_lens.utils.hashing.compute_digest, other.average
"""
    expected = {"Sampling", "stats.average", "stats.Bootstrap", "utils.hashing.compute_digest"}
    assert list_library_paths(source) == {f"hallucination_lens.{path}" for path in expected}
    assert not is_documented("hallucination_lens.utils.hashing.compute_digest")


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_uses_only_documented_names(notebook):
    cells = nbformat.read(notebook, as_version=4).cells
    source = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    paths = list_library_paths(source)
    assert "hallucination_lens.load_profile" in paths
    assert sorted(path for path in paths if not is_documented(path)) == []
    attributes = [node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    assert [name for name in attributes if name.startswith("_")] == []


def test_every_exported_name_is_documented():
    names = [info.name for info in pkgutil.iter_modules(hl.__path__) if info.ispkg]
    packages = [hl, *(import_module(f"hallucination_lens.{name}") for name in names)]
    paths = [f"{package.__name__}.{name}" for package in packages for name in getattr(package, "__all__", ())]
    assert [path for path in paths if not is_documented(path)] == []


def test_every_documented_name_is_exported_or_defined_by_its_module():
    for path, members in MEMBERS_BY_PATH.items():
        module_name, _, name = path.rpartition(".")
        module = import_module(module_name)
        value = getattr(module, name)
        if hasattr(module, "__all__"):
            assert name in module.__all__, path
        elif inspect.isfunction(value) or inspect.isclass(value):
            assert value.__module__ == module_name, path
        assert [member for member in members if not hasattr(value, member)] == [], path


def test_docstrings_name_every_parameter():
    missing_by_path = {
        path: missing
        for path, docstring, parameters in list_documented_callables()
        if (missing := parameters - set(re.findall(r"^ +\**(\w+):", docstring or "", re.MULTILINE)))
        or not docstring
    }
    assert missing_by_path == {}
