"""Finding the user's own modules that a source file imports, without running them."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

# These count as installed even in an editable checkout: importing one twice would break the process.
_LIBRARIES = {"hallucination_lens", "numpy", "torch", "transformer_lens", "transformers", "__main__"}


@cache
def _list_imported_names(source: str | bytes, package: str) -> list[str]:
    """Return the absolute names in all import statements, including those inside functions."""
    names = []
    with suppress(SyntaxError):  # reported when the module runs
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import():
                    names += [alias.name for alias in node.names]
                case ast.ImportFrom():
                    with suppress(ImportError):
                        module = resolve_name("." * node.level + (node.module or ""), package)
                        names += [f"{module}.{alias.name}" for alias in node.names]
                case ast.Call(
                    ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    [ast.Constant(str(name)), *_],
                ):
                    names.append(name)
    return names


def _find_local_files(name: str) -> Iterator[tuple[str, Path]]:
    """Yield (module name, source file) for `name` and its parent packages, unless they are installed."""
    top_level, *parts = name.split(".")
    if not top_level or top_level in _LIBRARIES or top_level in sys.stdlib_module_names:
        return
    with suppress(ValueError):  # a module in sys.modules that has no spec
        if not (spec := find_spec(top_level)):
            return
        for location in map(Path, spec.submodule_search_locations or filter(None, [spec.origin])):
            if {"site-packages", "dist-packages"} & set(location.parts):
                continue
            for depth in range(len(parts) + 1):
                stem = location.joinpath(*parts[:depth])
                files = [stem / "__init__.py", stem.parent / f"{stem.name.removesuffix('.py')}.py"]
                if file := next(filter(Path.is_file, files), None):
                    yield ".".join([top_level, *parts[:depth]]), file


def find_local_imports(source: str) -> dict[str, Path]:
    """Map the name of each local module that `source` imports, directly or indirectly, to its file."""
    files: dict[str, Path] = {}
    pending_names = list(_list_imported_names(source, ""))
    while pending_names:
        for name, file in _find_local_files(pending_names.pop()):
            if name not in files:
                files[name] = file
                package = name if file.name == "__init__.py" else name.rpartition(".")[0]
                pending_names += _list_imported_names(file.read_bytes(), package)
    return dict(sorted(files.items()))
