"""The package outside its checkout, with the newest dependencies that it allows. Run `make test-install`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
from conftest import SMALL_MODEL
from tiny_models import FAMILIES

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def run_command(*command, directory=None):
    subprocess.run(list(map(str, command)), cwd=directory, check=True)


def test_the_wheel_and_a_git_install_run_score_and_the_starter_profile(
    tmp_path, get_tiny_model_directory, monkeypatch
):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "600")  # httpcore2 2.19 overflows on a timeout above 24 days
    source, working_directory = tmp_path / "source", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "_build", "results", "__pycache__"))
    run_command("git", "init", "-q", directory=source)
    run_command("git", "add", ".", directory=source)
    run_command(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@invalid",
        "commit",
        "-qm",
        "All",
        directory=source,
    )
    uv, environment = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "environment"
    run_command(*uv, "build", "--wheel", "--out-dir", working_directory, source)
    names = zipfile.ZipFile(next(working_directory.glob("*.whl"))).namelist()
    assert "hallucination_lens/py.typed" in names
    assert "hallucination_lens/data/detectors/SmolLM2-1.7B-Instruct.json" in names
    run_command(*uv, "venv", "--python", sys.executable, environment)
    bin_directory = environment / ("Scripts" if os.name == "nt" else "bin")
    install_command = [*uv, "pip", "install", "--python", environment]
    if torch_index := os.environ.get("TORCH_INDEX"):
        run_command(*install_command, "torch", "--index-url", torch_index)
    (working_directory / "q.csv").write_text("question,answer\nWhat is the capital of France?,Paris\n")

    for package in (
        [*working_directory.glob("*.whl")],
        ["--reinstall", "--no-deps", f"git+{source.as_uri()}"],
    ):
        run_command(*install_command, *package)
        run_command(
            bin_directory / "hallucination-lens",
            "score",
            "q.csv",
            "--model",
            SMALL_MODEL,
            directory=working_directory,
        )
        assert "Paris" in pd.read_csv(working_directory / "scores.csv").answer[0]
        (working_directory / "scores.csv").unlink()
        run_command(
            bin_directory / "hallucination-lens", "run", "--profile", "starter", directory=working_directory
        )

    load_script = "import sys, hallucination_lens as hl; [hl.load_model(path) for path in sys.argv[1:]]"
    run_command(
        bin_directory / "python",
        "-c",
        load_script,
        *map(get_tiny_model_directory, FAMILIES),
        directory=working_directory,
    )
