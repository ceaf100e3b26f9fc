"""`verify` passes on unmodified results, and fails on each kind of altered table."""

import json
import shutil

import numpy as np
import pytest
from conftest import SMALL_MODEL
from factories import build_small_profile
from typer.testing import CliRunner

import hallucination_lens as hl
from hallucination_lens.cli import app
from hallucination_lens.measurements.generations import measure_generations
from hallucination_lens.store import (
    StoredChunk,
    deserialize_chunks,
    get_shipped_results_directory,
    serialize_table,
)
from hallucination_lens.studies.catalogue import list_measurements
from hallucination_lens.verify import levels, with_models
from hallucination_lens.verify.levels import run_level

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("verify")]  # one worker computes small_results


def use_results_copy(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", str(shutil.copytree(source, tmp_path / "shipped")))


def modify_column(measurement, column, change, update_dependents=False):
    """Rewrite a column, and its hash in the manifest. `update_dependents` updates other manifests too."""
    directory = measurement.shipped_directory
    for index, chunk in directory.read_chunks(measurement.list_chunk_indices()).items():
        table = deserialize_chunks([chunk.content])
        table[column] = table[column].map(change, na_action="ignore")
        directory.write_chunk(
            index, StoredChunk(serialize_table(table), chunk.record), directory.read_manifest()
        )
        old, new = chunk.record["sha256"][:16], directory.read_manifest()["chunks"][str(index)]["sha256"][:16]
        for path in get_shipped_results_directory().glob("*/manifest.json") if update_dependents else ():
            path.write_text(path.read_text().replace(old, new))


def invoke_verify(*levels):
    return CliRunner().invoke(app, ["verify", *(f"--level={level}" for level in levels)])


@pytest.fixture
def book_generations(tmp_path, monkeypatch):
    use_results_copy(get_shipped_results_directory(), tmp_path, monkeypatch)
    profile = hl.load_profile("book")
    return measure_generations(profile, profile.inside.runs[-1], "NQ")


def test_shipped_results_pass_level_1_and_level_2_is_skipped_without_data(book_generations, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_DATA", "no such directory")
    result = invoke_verify(1, 2)
    assert result.output.endswith("Level 1: passed. Level 2: skipped. Level 3: not asked for.\n")
    assert result.exit_code == 2


def test_missing_results_error_names_their_source(monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", "no such directory")
    assert "come with a checkout" in str(invoke_verify(1).exception)


def test_one_changed_byte_fails(book_generations):
    path = book_generations.shipped_directory.path / "00000.parquet"
    path.write_bytes(path.read_bytes().replace(b"PAR1", b"PAR2", 1))
    result = invoke_verify(1)
    assert result.exit_code == 1
    assert f"chunks missing or altered 1 (tolerance 0), in {book_generations.key}" in result.output


@pytest.mark.parametrize(
    ("update_dependents", "message"), [(False, "inputs changed"), (True, "differences in AUROC")]
)
def test_altered_table_with_updated_hashes_fails(book_generations, update_dependents, message):
    modify_column(book_generations, "gram", np.zeros_like, update_dependents)
    result = invoke_verify(1)
    assert result.exit_code == 1
    assert any(line.startswith("  FAILED") and message in line for line in result.output.splitlines())


def test_altered_scores_differ_from_the_retained_generations(book_generations):
    modify_column(
        next(m for m in list_measurements(book_generations.profile) if m.name == "scores"),
        "eigenscore",
        lambda x: x + 0.01,
    )
    assert "FAILED clipped" in invoke_verify(1).output


def test_altered_settings_fail(book_generations):
    path = book_generations.shipped_directory.path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seed": 5}))
    assert "settings that differ from the profile" in invoke_verify(1).output


@pytest.fixture(scope="module")
def small_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALLUCINATION_LENS_CACHE", str(directory / "cache"))
        patch.setenv("HALLUCINATION_LENS_RESULTS", str(directory / "results"))
        profile = build_small_profile(directory, SMALL_MODEL)
        for measurement in list_measurements(profile):
            measurement.run()
            if measurement.ships:
                measurement.ship()
    return profile, directory / "results"


@pytest.fixture
def small_profile(small_results, tmp_path, monkeypatch):
    use_results_copy(small_results[1], tmp_path, monkeypatch)
    return small_results[0]


def test_every_kind_of_table_agrees_with_plain_forward_passes(small_profile):
    lines = []
    assert run_level(small_profile, 2, 0, lines.append) == "passed", lines
    checked = {line.split()[1].rstrip(":") for line in lines}
    assert checked >= {*with_models.REPLAYED, *with_models.RERUN, "grades", "semantic"}


@pytest.mark.parametrize(
    ("table", "column", "change", "quantity"),
    [
        ("generations", "log_probs", lambda rows: [row - 0.1 for row in rows], "log-probabilities"),
        ("generations", "gram", lambda gram: gram * 1.01, "Gram matrices"),
        ("generations", "answer", lambda text: "Oslo", "texts that differ from their tokens"),
        ("completions", "token_ids", lambda ids: ids + 1, "greedy tokens below the argmax"),
        ("curves", "logit", lambda curve: curve - 0.2, "curves"),
        ("curves", "rank", lambda ranks: ranks + 1, "ranks"),
        ("ablations", "effect", lambda effect: effect + 0.01, "values"),
        ("grades", "correct", lambda is_correct: not is_correct, "labels and texts that differ"),
    ],
)
def test_replay_detects_an_altered_table(small_profile, table, column, change, quantity):
    measurement = next(m for m in list_measurements(small_profile) if m.name == table)
    modify_column(measurement, column, change, update_dependents=True)
    deviations = with_models.check_measurement(measurement, np.random.default_rng(0))
    assert quantity in {deviation.quantity for deviation in deviations if not deviation.is_within_tolerance}


@pytest.mark.parametrize("outcome", ["passed", "FAILED", "skipped"])
def test_rule_digests_are_recorded_only_after_both_levels_pass(book_generations, monkeypatch, outcome):
    scores = next(table for table in list_measurements(book_generations.profile) if table.name == "scores")
    scores.shipped_directory.record_digests({"rules": "before a refactoring"}, overwrite=True)
    monkeypatch.setattr(levels, "run_level", lambda profile, level, *_: outcome if level == 2 else "passed")
    assert "requires levels 1 and 2" in str(
        CliRunner().invoke(app, ["verify", "--record", "--level=1"]).exception
    )
    CliRunner().invoke(app, ["verify", "--record"])
    assert bool(scores.list_missing_chunks()) == (outcome != "passed")
