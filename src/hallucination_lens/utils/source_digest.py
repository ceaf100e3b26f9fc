"""Digests of Python source that ignore comments, docstrings, annotations, imports and formatting."""

import ast
import inspect
import sys
from collections.abc import Callable, Set
from functools import cache
from textwrap import dedent
from types import ModuleType
from typing import Any

from pydantic_core import to_jsonable_python

from .hashing import compute_digest

_NAME_FIELDS = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name"}


def _is_ignored(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant()) | ast.Import() | ast.ImportFrom():
            return True
    return False


def parse_source(source: str) -> ast.Module:
    """Parse `source`, without its docstrings, signature annotations and import statements."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_ignored(statement)]
    return tree


@cache
def _list_package_globals(module: ModuleType) -> set[str]:
    """Return the global names of `module` that no absolute import binds. Lazy imports stay unresolved."""
    if not hasattr(module, "__file__"):  # a function defined in a notebook is hashed by its own source
        return set()
    imports = [
        node
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level)
    ]
    return vars(module).keys() - {alias.asname or alias.name for node in imports for alias in node.names}


def _describe_value(value: Any, visited: list[Any]) -> Any:
    """Serialize a constant, or a function with the globals that it uses. Names become indices."""
    if isinstance(value, Set):
        return sorted(value)
    if hasattr(value, "pattern"):
        return [value.pattern, int(value.flags)]
    if isinstance(value, type | ModuleType):
        return None
    if not inspect.isfunction(function := inspect.unwrap(value)):
        return to_jsonable_python(value, fallback=lambda item: _describe_value(item, visited))
    if function in visited:
        return visited.index(function)
    visited.append(function)
    module, tree = sys.modules[function.__module__], parse_source(dedent(inspect.getsource(function)))
    nodes = [(node, _NAME_FIELDS[type(node)]) for node in ast.walk(tree) if type(node) in _NAME_FIELDS]
    local_names = {
        getattr(node, field) for node, field in nodes if not isinstance(getattr(node, "ctx", None), ast.Load)
    }
    aliases: dict[str, str] = {}
    for node, field in nodes:
        if (name := getattr(node, field)) in local_names or name in _list_package_globals(module):
            setattr(node, field, aliases.setdefault(name, f"_{len(aliases)}"))
    dependencies = [getattr(module, name) for name in aliases if name not in local_names]
    return [ast.unparse(tree), [_describe_value(item, visited) for item in dependencies]]


@cache
def compute_source_digest(*functions: Callable[..., Any]) -> str:
    """Hash `functions`, and the package's functions and constants that they refer to by name.

    Renaming a function, parameter, variable or constant does not change the digest.
    """
    return compute_digest([_describe_value(function, []) for function in functions])
