"""Caching, resuming and cost limits, on a measurement that needs no model."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd
import pytest
from factories import build_squares_table

import hallucination_lens as hl
from hallucination_lens.measurements.cost import MAX_IMPLICIT_ITEMS
from hallucination_lens.measurements.items import Items, shuffle_by_hash
from hallucination_lens.store import get_cached_results_directory, get_shipped_results_directory


@pytest.fixture(autouse=True)
def use_empty_shipped_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", str(tmp_path / "shipped"))


def fail_on_load():
    raise AssertionError("reading must not need the data")


def test_table_is_computed_once_and_read_without_loading_data():
    computed = []
    assert build_squares_table(computed).read().square.tolist() == [value**2 for value in range(10)]
    assert len(build_squares_table(computed, n=500, load=fail_on_load).read()) == 10
    assert computed == [0, 4, 8]


@pytest.mark.parametrize("expected_count", [3, 10, 50])
def test_actual_item_count_overrides_the_expected_count(expected_count):
    computed = []
    table = build_squares_table(
        computed, items=Items("ten", lambda: range(10), 4, expected_count=expected_count)
    )
    assert table.count_items() == expected_count
    assert len(table.read()) == table.count_items() == 10
    assert computed == [0, 4, 8]


def test_raising_n_computes_only_new_chunks():
    computed = []
    assert [len(build_squares_table(computed, n).read()) for n in (5, 2, 8, 9)] == [5, 2, 8, 9]
    assert computed == [0, 4, 8]


def test_key_depends_on_every_setting_except_n():
    base = build_squares_table([])
    changed = [
        replace(base, version=2),
        replace(base, settings={"a": 2}),
        replace(base, items=replace(base.items, version="other")),
        replace(base, items=replace(base.items, chunk_size=5)),
        replace(base, profile=base.profile.model_copy(update={"seed": 1})),
        replace(base, inputs=[base]),
        replace(base, inputs=[replace(base, version=2)]),
    ]
    assert len({measurement.key for measurement in [base, *changed]}) == len(changed) + 1
    assert build_squares_table([], n=3).key == base.key


@pytest.mark.parametrize("corrupt", [lambda path: path.write_bytes(path.read_bytes()[:-9]), os.remove])
def test_only_a_corrupt_chunk_is_recomputed(corrupt):
    computed = []
    expected = build_squares_table(computed).read()
    corrupt(get_cached_results_directory() / build_squares_table([]).key / "00001.parquet")
    pd.testing.assert_frame_equal(build_squares_table(computed).read(), expected)
    assert computed == [0, 4, 8, 4]


def test_full_disk_raises_an_error_and_keeps_complete_chunks(monkeypatch):
    computed = []
    build_squares_table(computed, n=4).read()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(hl.LensError, match="No space left"):
        patch.setattr(os, "fsync", raise_disk_full)
        build_squares_table(computed).read()
    assert build_squares_table([]).list_missing_chunks() == [1, 2]
    assert not list(get_cached_results_directory().rglob("*.partial"))


def test_concurrent_runs_compute_each_chunk_once():
    computed = []
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: build_squares_table(computed).read(), range(2))
    pd.testing.assert_frame_equal(first, second)
    assert sorted(computed) == [0, 4, 8]


def test_missing_book_table_error_names_the_run_command():
    computed = []
    with pytest.raises(hl.LensError, match="hallucination-lens run --profile book"):
        build_squares_table(computed, profile="book").read()
    assert computed == []


def test_run_resumes_from_shipped_chunks(monkeypatch, tmp_path):
    table = build_squares_table([], n=4)
    table.run()
    table.ship()
    record = json.loads((get_shipped_results_directory() / table.key / "manifest.json").read_bytes())[
        "chunks"
    ]["0"]
    assert {"sha256", "seconds", "hardware", "commit", "packages"} <= record.keys()

    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "another machine"))
    computed = []
    assert len(build_squares_table(computed).read()) == 10
    assert computed == [4, 8]


def test_newer_format_version_is_rejected():
    build_squares_table([]).run()
    (get_cached_results_directory() / build_squares_table([]).key / "manifest.json").write_text(
        '{"format": 2}'
    )
    with pytest.raises(hl.LensError, match="format 2"):
        build_squares_table([]).read()


def test_shuffle_ignores_file_order_and_keeps_passages_adjacent():
    questions = [
        hl.Question(f"q{turn}", context=f"passage {passage}") for turn in range(3) for passage in range(6)
    ]
    ordered = shuffle_by_hash(questions, seed=0)
    assert [question.text for question in ordered] == ["q0", "q1", "q2"] * 6
    assert [q.context for q in shuffle_by_hash(questions[::-1], seed=0)] == [q.context for q in ordered]
    assert shuffle_by_hash(questions, seed=1) != ordered


@pytest.mark.parametrize("write_count", range(6))
def test_run_interrupted_at_any_write_resumes_to_the_same_table(monkeypatch, write_count):
    successful_writes = iter(range(write_count))

    def fsync(descriptor):
        if next(successful_writes, None) is None:
            raise KeyboardInterrupt

    computed = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", fsync)
        build_squares_table(computed).read()
    assert build_squares_table(computed).read().square.tolist() == [value**2 for value in range(10)]
    assert len(computed) == 4, "only the current chunk is lost"


def test_recomputed_input_invalidates_dependent_chunks(monkeypatch, tmp_path):
    """As when generations that do not ship are decoded again on other hardware."""

    def build_tables(value):
        def generate(chunk):
            return pd.DataFrame({"item": item, "value": value} for item, _ in chunk.indexed_items)

        source = build_squares_table([], name="source", ships=False, compute=generate)
        return source, build_squares_table(
            [], inputs=[source], compute=lambda chunk: chunk.read_input_rows(source)
        )

    _, derived = build_tables("first")
    derived.run()
    derived.ship()
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "another machine"))
    source, derived = build_tables("second")
    assert set(derived.read().value) == {"first"}
    source.read_rows(4, 8)
    assert derived.read().value.tolist() == ["first"] * 4 + ["second"] * 4 + ["first"] * 2


def test_large_read_needs_an_opt_in_and_counts_its_inputs():
    computed, size = [], MAX_IMPLICIT_ITEMS + 1
    source = build_squares_table(computed, items=Items("large", lambda: range(size), chunk_size=200))
    fitted = build_squares_table(computed, name="fitted", items=Items(), inputs=[source], reads_all=True)
    with pytest.raises(hl.LensError, match=f"{source.key}.*{size} items in 3 chunks"):
        fitted.read()
    assert computed == []
    assert len(build_squares_table([], items=replace(source.items, n=3), inputs=[source]).read()) == 3
    allowed = replace(source, version=2, profile=hl.load_profile("book", allow_large_runs=True))
    assert len(allowed.read()) == size


def test_explicit_run_needs_no_opt_in():
    measurement = build_squares_table(
        [], items=Items("large", lambda: range(MAX_IMPLICIT_ITEMS + 1), chunk_size=500)
    )
    measurement.run()
    assert len(measurement.read()) == MAX_IMPLICIT_ITEMS + 1


def test_book_profile_on_another_device_computes_nothing_implicitly():
    with pytest.raises(hl.LensError, match="10 items in 3 chunks"):
        replace(
            build_squares_table([]), profile=hl.load_profile("book", device="cpu", slurm={"cpus": 1})
        ).read()


@pytest.mark.parametrize("content", ["[]", "{", "{}"])
def test_corrupt_manifest_error_names_the_file(content):
    build_squares_table([]).run()
    (get_cached_results_directory() / build_squares_table([]).key / "manifest.json").write_text(content)
    with pytest.raises(hl.LensError, match=r"manifest\.json is damaged"):
        build_squares_table([]).read()
