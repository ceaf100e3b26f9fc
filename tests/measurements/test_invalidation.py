"""Editing a displayed rule, or replacing lens weights, invalidates the tables that depend on it."""

import io
import json
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow.parquet as pq
import pytest
from factories import RULE, build_small_profile, build_squares_table, import_rule

import hallucination_lens as hl
from hallucination_lens.grading import recall
from hallucination_lens.store import (
    ChunkDirectory,
    StoredChunk,
    get_cached_results_directory,
    get_lens_path,
    get_shipped_results_directory,
)
from hallucination_lens.studies import known_facts, lenses


@pytest.fixture(autouse=True)
def use_empty_shipped_results(tmp_path, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", str(tmp_path / "shipped"))


@pytest.fixture
def load_rule(tmp_path, monkeypatch):
    return partial(import_rule, tmp_path, monkeypatch)


def find_every_answer(completion, target):
    return "correct", 0


@pytest.mark.slow
def test_edited_find_answer_regrades_stored_completions(tmp_path, get_tiny_model_directory, monkeypatch):
    profile = build_small_profile(tmp_path, get_tiny_model_directory("llama"))
    run = profile.known_facts.runs[0]
    assert set(known_facts.read_prompts(profile, run).verdict) == {"wrong"}
    monkeypatch.setattr(recall, "find_answer", find_every_answer)
    monkeypatch.setattr(known_facts, "get_loaded_model", None)
    assert set(known_facts.read_prompts(profile, run).verdict) == {"correct"}


def test_rule_edit_invalidates_shipped_chunks_and_equal_values_keep_their_bytes(
    load_rule, monkeypatch, tmp_path
):
    source = build_squares_table([], profile="book", rules=[load_rule(RULE)])
    source.run()
    source.ship()
    directory = ChunkDirectory(get_shipped_results_directory() / source.key)
    for index, chunk in directory.read_chunks(range(3)).items():  # as another pyarrow version would encode it
        pq.write_table(pq.read_table(io.BytesIO(chunk.content)), content := io.BytesIO())
        directory.write_chunk(index, StoredChunk(content.getvalue(), chunk.record), directory.read_manifest())
    dependent = build_squares_table([], profile="book", name="dependent", inputs=[source])
    dependent.run()
    dependent.ship()

    def compute(chunk):
        return source.compute(chunk).replace({"square": {81: 0}})

    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "another machine"))
    edited = replace(source, compute=compute, rules=[load_rule(RULE.replace("> 0", "> 1"))])
    with pytest.raises(hl.LensError, match="outdated"):
        edited.read()
    edited.run()
    edited.ship()
    assert replace(dependent, inputs=[edited]).list_missing_chunks() == [2]
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "a third machine"))
    assert edited.read().square.tolist()[-2:] == [64, 0]


@pytest.mark.parametrize("method", ["read", "ship"])
def test_chunks_without_digests_are_reused_and_then_tracked(load_rule, method, monkeypatch, tmp_path):
    computed = []
    build_squares_table(computed).run()
    getattr(build_squares_table(computed, rules=[load_rule(RULE)]), method)()
    assert computed == [0, 4, 8]
    if method == "ship":
        monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "another machine"))
    assert build_squares_table([], rules=[load_rule(RULE)]).list_missing_chunks() == []
    assert build_squares_table([], rules=[load_rule(RULE.replace("> 0", "> 1"))]).list_missing_chunks() == [
        0,
        1,
        2,
    ]


@pytest.mark.slow
def test_replaced_lens_weights_give_the_table_of_an_empty_cache(tmp_path, get_tiny_model_directory):
    model = str(get_tiny_model_directory("llama"))
    table = lenses.held_out_kl(build_small_profile(tmp_path, model), model)
    before = table.read()
    table.ship()
    (path,) = (tmp_path / "cache/lenses").iterdir()
    hl.train_tuned_lens(hl.load_model(model), ["aaaa bbbb aaaa"], steps=1).save(path)
    after = table.read()
    expected = table.compute(None)
    assert after.kl.map(list).tolist() == expected.kl.map(list).tolist() != before.kl.map(list).tolist()
    table.ship()
    path.unlink()
    pd.testing.assert_frame_equal(table.read(), after)
    assert not path.exists()


def test_local_lens_does_not_invalidate_another_machines_shipped_chunks(tmp_path, monkeypatch):
    def write_lens(content):
        get_lens_path({}).parent.mkdir(parents=True)
        get_lens_path({}).write_bytes(content)

    table = build_squares_table([], settings={"lens": {}})
    write_lens(b"publisher")
    table.run()
    table.ship()
    assert (
        "lens"
        in json.loads((get_cached_results_directory() / table.key / "manifest.json").read_bytes())["chunks"][
            "0"
        ]
    )
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "another machine"))
    write_lens(b"reader")
    assert table.list_missing_chunks() == []
