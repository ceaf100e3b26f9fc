"""Saved claims follow their notebook and tables, and `ship` deletes only on request."""

import shutil
from dataclasses import replace
from pathlib import Path

import nbformat
import numpy as np
import pytest
from factories import build_squares_table
from typer.testing import CliRunner

import hallucination_lens as hl
from hallucination_lens.claims.records import Claim, read_claims, save_claims, ship_claims
from hallucination_lens.cli import app
from hallucination_lens.profile.schema import Profile, Run
from hallucination_lens.stats import Estimate
from hallucination_lens.store import (
    ChunkDirectory,
    StoredChunk,
    get_cached_results_directory,
    get_shipped_results_directory,
    serialize_table,
)
from hallucination_lens.studies import inside

CODE = """profile = hl.load_profile()
claims = {run: [Claim("It is small", "0.1", estimate, 7, below=0.2)]}
save_claims(profile, "chapter", claims)"""
SHIPPED = get_shipped_results_directory()


@pytest.fixture(autouse=True)
def use_temporary_project(tmp_path, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", str(tmp_path / "shipped"))
    monkeypatch.chdir(tmp_path)


def write_notebook(code, prose="Text"):
    cells = [nbformat.v4.new_markdown_cell(prose), *map(nbformat.v4.new_code_cell, ["%time 1", code])]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "own.ipynb")


def save_claim(profile, below=0.2, chapter="chapter"):
    claim = Claim("It is small", "0.1", Estimate(np.linspace(0, 0.1, 50)), 7, below=below)
    save_claims(profile, chapter, {Run(model="main"): [claim]})


def assert_stale(profile):
    with pytest.warns(UserWarning, match="again: chapter"):
        claims = read_claims(profile)
    assert claims.empty
    assert claims.attrs["stale"] == ["chapter"]


@pytest.mark.parametrize("is_shipped", [False, True])
def test_edited_bound_hides_the_verdict_until_the_chapter_runs(is_shipped, tmp_path):
    profile = hl.load_profile("starter")
    write_notebook(CODE)
    save_claim(profile)
    if is_shipped:
        ship_claims(profile)
        shutil.rmtree(tmp_path / "cache")
    write_notebook(CODE.replace("below=0.2", "below=-0.9"))
    assert_stale(profile)
    assert ship_claims(profile) == ["chapter"]
    save_claim(profile, below=-0.9)
    assert read_claims(profile).verdict.tolist() == ["fails"]


def test_prose_comments_formatting_and_the_profile_line_keep_claims_current():
    profile = hl.load_profile("starter")
    write_notebook(CODE)
    save_claim(profile)
    code = (
        CODE.replace("load_profile()", "load_profile(device='cpu')").replace('"', "'").replace(", ", ",\n ")
    )
    write_notebook(f"# Comment\n{code}", prose="Other text")
    assert read_claims(profile).verdict.tolist() == ["holds"]


@pytest.mark.slow
def test_updated_shipped_results_replace_a_cached_verdict(tmp_path, monkeypatch):
    profile = hl.load_profile("starter")
    table = inside.quoted(profile)
    rows = table.read()
    table.ship()
    save_claim(profile)
    assert read_claims(profile).verdict.tolist() == ["holds"]

    directory = ChunkDirectory(get_shipped_results_directory() / table.key)
    directory.write_chunk(
        0, StoredChunk(serialize_table(rows[:1]), {"inputs": {}}), directory.read_manifest()
    )
    assert_stale(profile)
    with monkeypatch.context() as patch:
        patch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "publisher"))
        table.read()
        save_claim(profile, below=-0.9)
        ship_claims(profile)
    assert read_claims(profile).verdict.tolist() == ["fails"]
    assert read_claims(profile, shipped_only=True).verdict.tolist() == ["fails"]


@pytest.mark.slow
def test_edited_data_file_makes_only_its_readers_stale():
    Path("quiz.csv").write_text("question,answer\nWho?,Ida\n")
    profile = hl.load_profile("starter", questions="quiz.csv")
    save_claim(profile, chapter="independent")
    inside.quoted(profile).read()
    save_claim(profile)
    Path("quiz.csv").write_text("question,answer\nWho?,Eve\n")
    with pytest.warns(UserWarning, match="again: chapter"):
        assert read_claims(profile).chapter.tolist() == ["independent"]


@pytest.mark.slow
def test_execution_settings_do_not_select_other_claims(monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", str(SHIPPED))
    Path("copy.toml").write_text('device = "cpu"\nslurm.qos = "long"\nallow_large_runs = true')
    expected = read_claims(hl.load_profile("book"))
    assert len(expected) > 100
    assert read_claims(hl.load_profile("copy.toml")).equals(expected)


def test_new_profile_field_at_its_default_keeps_claims_of_both_layouts(tmp_path):
    class LaterProfile(Profile):
        new_field: int = 3

    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/cache/claims", tmp_path / "cache/claims")
    profile = hl.load_profile("starter")
    save_claim(profile)
    assert read_claims(LaterProfile(**dict(profile))).chapter.tolist() == ["chapter", "fixture"]
    assert read_claims(LaterProfile(**dict(profile), new_field=4)).empty


BASE_MODEL = "HuggingFaceTB/SmolLM2-1.7B"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"n": 1000},
        {"n": 50},
        {"semantic": {"n": 600}, "inside": {"variants_n": 700}},
        {"inside": {"runs": [{"model": "gpt2"}, {"model": BASE_MODEL}]}},
        {"model": BASE_MODEL},
        {"model": BASE_MODEL, "pins": {BASE_MODEL: {"dtype": "float32"}}},
    ],
    ids=str,
)
def test_claims_survive_changes_to_the_inherited_book_profile(changes, monkeypatch):
    with monkeypatch.context() as patch:
        fixtures = Path(__file__).parents[1] / "fixtures/format_1"
        patch.setattr("hallucination_lens.profile.loader.get_data_directory", lambda: fixtures)
        released = hl.load_profile("book", **changes)
    current = hl.load_profile("book", **changes)
    assert released.dump_study_settings() != current.dump_study_settings()
    save_claim(released)
    assert read_claims(current).verdict.tolist() == ["holds"]
    assert read_claims(hl.load_profile("book", **changes | {"inside": {"variants_n": 701}})).empty
    save_claim(current, below=-1)
    assert read_claims(current).verdict.tolist() == ["fails"]


@pytest.mark.slow
def test_ship_lists_superseded_files_and_prunes_only_its_own():
    def list_files():
        return {path for path in get_shipped_results_directory().rglob("*") if path.is_file()}

    superseded, annotated = build_squares_table([]), build_squares_table([], version=2)
    for table in (superseded, annotated):
        table.run()
        table.ship()
    save_claim(hl.load_profile("starter"))
    ship_claims(hl.load_profile("starter"))
    own_files = list_files()
    shutil.copytree(
        get_cached_results_directory() / superseded.key, get_shipped_results_directory() / "backup"
    )
    names = ["mine/manifest.json", "mine/note.txt", "claims/mine/a.json", f"claims/{'a' * 16}/b.json"]
    for name in [*names, f"{annotated.key}/note.txt", f"{annotated.key}/00007.parquet"]:
        (get_shipped_results_directory() / name).parent.mkdir(exist_ok=True)
        (get_shipped_results_directory() / name).write_text('{"format": 1}')
    foreign_files = list_files() - own_files
    current = inside.quoted(hl.load_profile("book"))
    replace(current, compute=superseded.compute, items=replace(current.items, load=lambda: range(40))).run()

    output = CliRunner().invoke(app, ["ship"]).output
    current_files = set((get_shipped_results_directory() / current.key).iterdir())
    assert list_files() == own_files | foreign_files | current_files
    assert "1 of 101 tables" in output
    assert f"{superseded.key} (4 files)" in output
    assert "--prune` deletes these 9 files" in output

    assert CliRunner().invoke(app, ["ship", "--prune"]).exit_code == 0
    assert list_files() == foreign_files | current_files
    assert not (get_shipped_results_directory() / superseded.key).exists()
