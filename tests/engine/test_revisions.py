"""The revision of a local model, and its compatibility with format 1 revisions."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

import hallucination_lens as hl
from hallucination_lens.engine.hub import find_revision, matches_revision
from hallucination_lens.profile.pins import resolve_revision

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_1"
FORMAT_1_REVISION = json.loads((FIXTURES / "detector.json").read_bytes())["settings"]["model revision"]


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def append_byte(file_name):
    with Path("model", file_name).open("ab") as stream:
        stream.write(b" ")


@pytest.mark.parametrize(
    "file_name",
    ["README.md", "notes.txt", "scores.json", "lens.safetensors", "optimizer.pt", "training_args.bin"],
)
def test_other_files_change_neither_the_revision_nor_a_format_1_match(file_name):
    revision = find_revision("model")
    assert matches_revision("model", revision, FORMAT_1_REVISION)
    append_byte(file_name)
    assert find_revision("model") == revision
    assert matches_revision("model", revision, FORMAT_1_REVISION)


@pytest.mark.parametrize(
    "file_name",
    [
        *("model.safetensors", "pytorch_model-00001-of-00002.bin", "config.json", "generation_config.json"),
        *("tokenizer.json", "tokenizer.model", "merges.txt", "vocab.json", "chat_template.jinja"),
    ],
)
def test_model_files_change_the_revision_and_invalidate_format_1_results(file_name):
    revision = find_revision("model")
    append_byte(file_name)
    assert resolve_revision(hl.load_profile(), "model") == find_revision("model") != revision
    assert not matches_revision("model", find_revision("model"), FORMAT_1_REVISION)


def test_a_shard_of_any_name_is_hashed():
    Path("model/model.safetensors.index.json").write_text('{"weight_map": {"w": "part1.safetensors"}}')
    append_byte("part1.safetensors")
    revision = find_revision("model")
    append_byte("part1.safetensors")
    assert find_revision("model") != revision


def test_format_1_results_keep_their_key_after_files_are_added():
    append_byte("LICENSE")
    append_byte("notes.md")
    assert resolve_revision(hl.load_profile(), "model") == FORMAT_1_REVISION
    append_byte("README.md")
    assert resolve_revision(hl.load_profile(), "model") == FORMAT_1_REVISION


def test_a_model_loaded_before_its_directory_changed_does_not_match():
    assert not matches_revision("model", "0" * 16, FORMAT_1_REVISION)


def test_each_file_is_hashed_once(monkeypatch):
    hashed_files, file_digest = [], hashlib.file_digest

    def record_digest(stream, algorithm):
        hashed_files.append(Path(stream.name).name)
        return file_digest(stream, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    assert matches_revision(str(Path("model").resolve()), find_revision("model"), FORMAT_1_REVISION)
    assert sorted(hashed_files) == sorted(file.name for file in Path("model").iterdir())
