"""Plugin files: user-defined detectors, graders and hooks, loadable in every process."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..datasets.items import Question
from ..detectors.registry import DETECTORS, Detector
from ..errors import LensError
from ..grading.graders import GRADER_VERSIONS, GRADERS
from ..utils.files import read_text, resolve_input_file
from ..utils.hashing import compute_digest, compute_sha256
from ..utils.local_imports import find_local_imports


@dataclass(frozen=True)
class PluginFunction:
    call: Callable[..., Any]
    version: str
    """For result keys: its name, and a digest of its file and of the local modules that the file imports."""


_loaded_plugins: dict[Path, tuple[ModuleType, dict[str, Detector]]] = {}
"""For each plugin file, its current module and the detectors that it registered."""


def _unload_modules(files: dict[str, Path]) -> None:
    """Make the next import run these modules' current source. A bytecode file can miss an edit."""
    packages = {name.partition(".")[0] for name in files}
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
    for file in files.values():
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()


def _load_plugin(path: Path) -> ModuleType:
    importlib.invalidate_caches()
    source = read_text(path)
    imports = find_local_imports(source)
    hashes = [(name, compute_sha256(file.read_bytes())) for name, file in imports.items()]
    module_name = f"plugin_{compute_digest(source, *hashes)}"
    module, detectors = _loaded_plugins.get(path, (None, {}))
    if module and module.__name__ == module_name:
        DETECTORS.update(detectors)
        return module

    _loaded_plugins.pop(path, None)
    for name, function in detectors.items():
        if DETECTORS.get(name) is function:
            del DETECTORS[name]
    _unload_modules(imports)
    previous_detectors = dict(DETECTORS)
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec"), vars(module))  # not importlib, which would use cached bytecode
    except Exception as error:
        DETECTORS.clear()
        DETECTORS.update(previous_detectors)
        raise LensError(f"The plugin {path} failed to load: {type(error).__name__}: {error}") from error
    added = {name: call for name, call in DETECTORS.items() if previous_detectors.get(name) is not call}
    _loaded_plugins[path] = module, added
    # A plugin that extends sys.path reveals further local imports, which belong in its name.
    return module if find_local_imports(source).keys() <= imports.keys() else _load_plugin(path)


def load_plugins(files: Sequence[str]) -> list[ModuleType]:
    """Register each file's detectors. A file runs again if it or one of its local imports has changed."""
    return [_load_plugin(resolve_input_file(file).resolve()) for file in files]


def find_function(name: str, files: Sequence[str]) -> PluginFunction:
    for module in reversed(load_plugins(files)):
        if callable(function := getattr(module, name, None)):
            return PluginFunction(function, f"{name} in {module.__name__}")
    raise LensError(f"No plugin defines a function {name!r}. The plugins are: {', '.join(files) or 'none'}.")


def find_grader(name: str, plugins: Sequence[str]) -> PluginFunction:
    """Return a built-in or plugin grader, with its verdicts coerced to True, False or None."""
    key = f"{name} v{GRADER_VERSIONS[name]}" if name in GRADER_VERSIONS else name
    try:
        grader = PluginFunction(GRADERS[name], key) if name in GRADERS else find_function(name, plugins)
    except LensError as error:
        raise LensError(f"The grader {name!r} is not one of {', '.join(GRADERS)}. {error}") from error

    def grade(answer: str, question: Question) -> bool | None:
        return None if (verdict := grader.call(answer, question)) is None else bool(verdict)

    return PluginFunction(grade, grader.version)
