"""A function's digest changes with its behavior, and with nothing else."""

import importlib
import sys
from functools import partial
from types import ModuleType

import pytest
from factories import RULE, import_rule

from hallucination_lens.utils.source_digest import compute_source_digest


@pytest.fixture
def load_rule(tmp_path, monkeypatch):
    return partial(import_rule, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("def rule(text):", 'def rule(text: str) -> bool:\n    """Docstring."""\n    # Comment.', False),
        ("set(split(text))", "set(\n        split( text ),\n    )", False),
        ("found", "tokens", False),
        ("split", "split_words", False),
        ("WORDS", "NEGATIONS", False),
        ('"no", "not", "never"', "'never', 'not', 'no'", False),
        ("UNUSED = 1", "UNUSED = 2", False),
        ("> 0", "> 1", True),
        ("len(", "sum(", True),
        ("findall", "split", True),
        ('"never"', '"none"', True),
        ("[a-z]+", "[a-y]+", True),
        ('+")', '+", re.I)', True),
    ],
)
def test_source_digest_changes_only_with_behavior(load_rule, old, new, is_changed):
    before, after = (compute_source_digest(load_rule(source)) for source in (RULE, RULE.replace(old, new)))
    assert old in RULE
    assert (before != after) == is_changed


def test_rule_defined_in_a_notebook_has_a_digest(load_rule, monkeypatch):
    rules = [load_rule(source) for source in (RULE, RULE.replace("> 0", "> 1"))]
    for rule in rules:
        monkeypatch.setitem(sys.modules, rule.__module__, ModuleType("__main__"))
    assert len(set(map(compute_source_digest, rules))) == 2


def test_lazy_imports_are_followed_only_within_the_package(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def compute_rule_digest(keyword, offset):
        package = tmp_path / f"digest_{keyword.strip()}_{offset}"
        package.mkdir()
        (package / "helper.py").write_text(f"def shift(value):\n    return value + {offset}\n")
        (package / "rule.py").write_text(
            f"{keyword}from .helper import shift\nlazy from not_installed import scale\n"
            "def rule(value):\n    return scale(shift(value))\n"
        )
        importlib.invalidate_caches()
        return compute_source_digest(importlib.import_module(f"{package.name}.rule").rule)

    assert compute_rule_digest("", 1) == compute_rule_digest("lazy ", 1) != compute_rule_digest("lazy ", 2)
