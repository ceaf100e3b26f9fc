"""`hallucination-lens run`, in a subprocess."""

import subprocess
import sys
import time

import pytest
from factories import build_small_profile
from typer.testing import CliRunner

from hallucination_lens.cli import app
from hallucination_lens.measurements.generations import measure_generations
from hallucination_lens.store import get_cached_results_directory

COMMAND = [sys.executable, "-m", "hallucination_lens"]


@pytest.mark.slow
def test_killed_run_resumes_to_the_same_chunks_as_an_uninterrupted_run(
    tmp_path, get_tiny_model_directory, monkeypatch
):
    questions = "question,answer\n" + "".join(f"What is {n} plus one?,{n + 1}\n" for n in range(40))
    profile = build_small_profile(tmp_path, get_tiny_model_directory("llama"), questions)
    measurement = measure_generations(profile, profile.inside.runs[0], "Mine")
    arguments = ["run", "--profile", profile.name, "--only", "generations"]

    with subprocess.Popen([*COMMAND, *arguments]) as process:
        while len(list(get_cached_results_directory().rglob("*.parquet"))) < 3 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert 0 < len(measurement.list_missing_chunks()) < 20
    assert CliRunner().invoke(app, arguments).exit_code == 0
    resumed = {path.name: path.read_bytes() for path in get_cached_results_directory().rglob("*.parquet")}

    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "uninterrupted"))
    measurement.run()
    assert len(resumed) == 20
    assert resumed == {
        path.name: path.read_bytes() for path in get_cached_results_directory().rglob("*.parquet")
    }


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--profile", "bok"], "neither a file"), (["--only", "x"], "The tables are")]
)
@pytest.mark.slow
def test_run_command_reports_errors_without_a_traceback(arguments, message):
    result = subprocess.run([*COMMAND, "run", *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_help_imports_no_numerical_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "hallucination_lens", "score", "--help"]
    imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr.split()
    assert "typer" in imports
    assert not {"numpy", "pandas", "torch"} & set(imports)
