"""Plugin keys, reloading, and detector registration."""

import hashlib
import json
import os
import sys
from pathlib import Path

import pytest

import hallucination_lens as hl
from hallucination_lens.detectors.registry import BUILT_IN, DETECTORS
from hallucination_lens.profile.plugins import find_function, load_plugins
from hallucination_lens.studies.inside import read_set

DETECTOR = "import hallucination_lens as hl\n@hl.detector\ndef {name}(generation):\n    return {value}\n"


@pytest.fixture(autouse=True)
def isolate_imports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]
    for name in DETECTORS.keys() - BUILT_IN:
        del DETECTORS[name]


def write_source(name, source):
    """The constant modification time makes a bytecode file of the same source size look current."""
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(source)
    os.utime(name, (1e9, 1e9))


@pytest.mark.parametrize(
    ("plugin_source", "constant_file"),
    [
        ("import user_constants\nget_value = lambda: user_constants.K", "user_constants.py"),
        ("from user_indirect import K\nget_value = lambda: K", "user_constants.py"),
        ("def get_value():\n    from user_constants import K\n    return K", "user_constants.py"),
        ("from user_package import K\nget_value = lambda: K", "user_package/inner.py"),
        ("from user_namespace.a import b\nget_value = lambda: b.K", "user_namespace/a/b.py"),
        (
            "import importlib\nget_value = lambda: importlib.import_module('user_constants').K",
            "user_constants.py",
        ),
        (
            "import os, sys\nsys.path.append(os.path.abspath('lib'))\n"
            "from user_constants import K\nget_value = lambda: K",
            "lib/user_constants.py",
        ),
    ],
)
def test_local_imports_are_in_the_key_and_are_reloaded(plugin_source, constant_file):
    write_source("plugin.py", plugin_source)
    write_source("user_indirect.py", "from user_constants import K")
    write_source("user_package/__init__.py", "from .inner import K")
    versions = []
    for value in (1, 0, 1):
        write_source(constant_file, f"K = {value}")
        function = find_function("get_value", ["plugin.py"])
        assert function.call() == value
        assert find_function("get_value", ["plugin.py"]) == function
        versions.append(function.version)
    assert versions[0] == versions[2] != versions[1]


def test_plugin_without_local_imports_keeps_its_format_1_key():
    source = "import json, pandas.io\nimport hallucination_lens as hl\ndef own():\n    import not_installed\n"
    write_source("plugin.py", source)
    expected = hashlib.sha256(json.dumps([source]).encode()).hexdigest()[:16]
    assert find_function("own", ["plugin.py"]).version == f"own in plugin_{expected}"


def test_each_load_rebuilds_the_plugins_detectors():
    for name, value in [("own", 1), ("own", 2), ("own", 1), ("renamed", 3)]:
        write_source("plugin.py", DETECTOR.format(name=name, value=value))
        load_plugins(["plugin.py"])
        assert DETECTORS.keys() - BUILT_IN == {name}
        assert DETECTORS[name](None) == value


def test_failing_plugin_registers_no_detector():
    write_source("plugin.py", DETECTOR.format(name="own", value=1) + "1 / 0")
    with pytest.raises(hl.LensError, match="ZeroDivisionError"):
        load_plugins(["plugin.py"])
    assert tuple(DETECTORS) == BUILT_IN


@pytest.mark.slow
def test_result_column_names_are_reserved():
    profile = hl.load_profile("book")
    study_columns = read_set(profile, profile.inside.runs[0].at_most(5), "NQ").columns
    for name in [*study_columns, "Answer", "correct", "question", "decision", "label", "context", "response"]:
        write_source("plugin.py", DETECTOR.format(name=name, value=1))
        with pytest.raises(hl.LensError, match=r"reserved|built-in"):
            load_plugins(["plugin.py"])
