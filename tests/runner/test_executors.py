"""Planning a run, and distributing it over processes and Slurm jobs."""

from pathlib import Path

import pytest
from factories import build_small_profile
from tiny_models import save_tiny_model
from typer.testing import CliRunner

import hallucination_lens as hl
from hallucination_lens.cli import app
from hallucination_lens.runner import executors, planning
from hallucination_lens.store import get_cached_results_directory
from hallucination_lens.studies.catalogue import list_measurements

PAPER_FAMILIES = {"llama": "llama", "opt": "opt", "pythia": "neox-parallel", "falcon": "falcon"}


def read_cached_chunks():
    return {
        path.relative_to(get_cached_results_directory()): path.read_bytes()
        for path in get_cached_results_directory().rglob("*.parquet")
    }


@pytest.fixture
def profile(tmp_path, get_tiny_model_directory):
    (tmp_path / "plugin.py").write_text("def halve(activation, nodes):\n    return activation / 2\n")
    name = build_small_profile(tmp_path, get_tiny_model_directory("llama")).name
    return hl.load_profile(name, plugins=[tmp_path / "plugin.py"], hooks={"blocks.1.hook_mlp_out": "halve"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_executor", "tables"),
    [
        (
            lambda profile: executors.start_local_workers(profile, 2),
            ("generations", "fact-grades", "scores"),
        ),
        (lambda profile: executors.start_cluster_executor(profile, "local"), ("fact-grades",)),
    ],
    ids=["workers", "submitit"],
)
def test_distributed_run_equals_a_single_process_run(profile, start_executor, tables, tmp_path, monkeypatch):
    selected = [measurement for measurement in list_measurements(profile) if measurement.name in tables]
    with start_executor(profile) as runner:
        executors.run_in_stages(selected, runner)
    distributed_chunks = read_cached_chunks()
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", str(tmp_path / "one process"))
    for measurement in selected:
        measurement.run()
    assert len(distributed_chunks) >= 2
    assert distributed_chunks == read_cached_chunks()


@pytest.mark.slow
def test_stages_follow_dependencies_and_timings_run_last(profile):
    stages = []

    def runner(tasks):
        stages.append({task.key.rpartition("-")[0] for task in tasks})
        executors.compute_tasks(profile.model_dump_json(), tasks)

    names = ("errors", "scores", "cost")
    executors.run_in_stages([m for m in list_measurements(profile) if m.name in names], runner)
    assert {"completions", "sweeps"} < stages[0]
    assert stages[1:] == [{"fact-grades", "scores"}, {"errors"}, {"cost"}]


@pytest.mark.slow
def test_failed_job_error_includes_its_cause(profile):
    with (
        executors.start_cluster_executor(profile, "local") as runner,
        pytest.raises(hl.LensError, match="changed during"),
    ):
        runner([executors.Task("", "outdated-key", 0)])


def test_slurm_settings_become_sbatch_options(tmp_path, monkeypatch):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text(f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\necho "no such partition" >&2\nexit 1\n')
    sbatch.chmod(0o755)
    (tmp_path / "srun").symlink_to(sbatch)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    slurm = {
        "partition": "fast",
        "account": "lab",
        "qos": "long",
        "constraint": "a100|h100",
        "options": {"mail-type": "END", "nice": 1, "exclusive": True},
        "gpus": 2,
        "memory_gb": 48,
        "minutes": 90,
        "chunks_per_job": 2,
    }
    with (
        executors.start_cluster_executor(hl.load_profile("starter", slurm=slurm)) as runner,
        pytest.raises(hl.LensError, match="no such partition"),
    ):
        runner([executors.Task("model", "key", chunk) for chunk in range(5)])
    script = (tmp_path / "script").read_text()
    for option in ("partition=fast", "account=lab", "gpus-per-node=2", "mem=48GB", "time=90", "array=0-2"):
        assert f"#SBATCH --{option}" in script
    for option in ("qos=long", "constraint='a100|h100'", "mail-type=END", "nice=1", "exclusive"):
        assert f"#SBATCH --{option}" in script.splitlines()


@pytest.mark.slow
def test_dry_run_counts_missing_work_and_computes_nothing(profile):
    generations = next(
        measurement for measurement in list_measurements(profile) if measurement.name == "generations"
    )
    generations.compute_chunk(0)
    assert planning.list_missing_work([generations]).to_numpy().tolist() == [
        [generations.key, generations.label, 1, 2]
    ]
    before = read_cached_chunks()
    assert "Missing: " in CliRunner().invoke(app, ["run", "--profile", profile.name, "--dry-run"]).output
    assert read_cached_chunks() == before


def test_fetch_downloads_every_model_and_dataset(monkeypatch):
    fetched = []
    monkeypatch.setattr(planning, "download_model", lambda name, revision: fetched.append(name))
    monkeypatch.setattr(planning.datasets, "fetch", fetched.append)
    book = hl.load_profile("book")
    list(planning.fetch_dependencies(book))
    data = {
        "counterfact",
        "wikitext2-valid",
        "wikitext2-test",
        "coqa",
        "squad",
        "nq",
        "triviaqa",
        "truthfulqa",
        "mushroom-validation",
        "mushroom-test",
    }
    assert set(fetched) == set(book.pins) - {"sentence-transformers/all-MiniLM-L6-v2"} | data


@pytest.mark.slow
def test_paper_profile_runs_on_tiny_models_of_its_architectures(tmp_path):
    """The studies, device maps and dtypes are the profile's; the data is the starter set."""
    paper, starter = hl.load_profile("paper"), hl.load_profile("starter")
    text = paper.model_dump_json()
    for name in planning.list_language_models(paper)[:-1]:
        (family,) = [family for word, family in PAPER_FAMILIES.items() if word in name.lower().split("/")[1]]
        directory = tmp_path / family
        text = text.replace(
            f'"{name}"', f'"{directory if directory.exists() else save_tiny_model(family, directory)}"'
        )
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"{n} and 1?,{n + 1}\n" for n in range(4)))
    sets = {name: {"source": str(tmp_path / "q.csv")} for name in paper.sets}
    changes = hl.Profile.model_validate_json(text).model_dump(exclude={"name"})
    changes["sets"] = sets | {name: {"source": "starter-truthful"} for name in paper.clipping.calibration}
    changes["known_facts"]["facts"] = "starter-facts"
    changes["tuned_lens"] = {"text": "sampled", "held_out_text": "sampled", "held_out_tokens": 48}
    changes["inside"] |= {"encoder": starter.inside.encoder, "sampling": {"max_new_tokens": 3}}
    changes["truthful"] |= {"shots": [1, 2], "max_new_tokens": 3}
    changes["semantic"] |= {"entailment": None, "bertscore": None}
    measurements = list_measurements(hl.load_profile("paper", **changes, n=2))
    for measurement in measurements:
        measurement.run()
    assert {Path(measurement.model).name for measurement in measurements} == {"", *PAPER_FAMILIES.values()}
    assert {m.name for m in measurements} == {m.name for m in list_measurements(hl.load_profile("book"))}
    assert not any(measurement.list_missing_chunks() for measurement in measurements)
