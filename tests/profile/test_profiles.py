import subprocess
import sys

import pytest

import hallucination_lens as hl
from hallucination_lens.measurements.cost import MAX_IMPLICIT_ITEMS
from hallucination_lens.profile.loader import is_book_profile
from hallucination_lens.profile.pins import resolve_model_spec
from hallucination_lens.profile.schema import STUDIES, Run
from hallucination_lens.runner.planning import list_datasets, list_missing_work
from hallucination_lens.store import get_cached_results_directory, get_shipped_results_directory
from hallucination_lens.studies import inside
from hallucination_lens.studies.catalogue import list_measurements


def write_profile(tmp_path, text):
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding="utf-8-sig")
    return path


def test_default_profile_comes_from_the_environment(monkeypatch):
    assert is_book_profile(hl.load_profile())
    monkeypatch.setenv("HALLUCINATION_LENS_PROFILE", "paper")
    assert hl.load_profile().inside.encoder.endswith("nli-roberta-large")


def test_profile_file_overrides_only_its_own_keys(tmp_path):
    profile = hl.load_profile(write_profile(tmp_path, 'extends = "book"\ninside.sampling.top_k = 7'))
    assert profile.inside.sampling == hl.Sampling(top_k=7)
    assert profile.known_facts == hl.load_profile("book").known_facts
    assert not is_book_profile(profile)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "book"\ninside.chunks = 3', "inside.chunks"),
        ('extends = "book"\ninside.sampling.temprature = 3', "temprature"),
        ('extends = "book"\ninside.sampling.samples = 1', "2 or more"),
        ('extends = "book"\ninside.sets = ["coqa"]', "not under"),
        ('extends = "book"\nclipping.calibration = ["CoQA", "NQ"]', "other questions"),
        ('extends = "bok"', "book, paper, starter"),
        ('extends = "mine.toml"', "extends itself"),
        ("seed = ", "not TOML"),
        ("", "is empty"),
        ("inside.sampling.seed = 7", "top-level seed"),
        ("seed = 7\ninside.sampling.seed = 0", "top-level seed"),
        ('pins."openai-community/gtp2".dtype = "float16"', "gtp2"),
        ('pins."facebook/bart-large-mnli".dtype = "float16"', "only to language models"),
        ('model = "."\npins.".".revision = "main"', "revision is its content"),
        ("chat = { use = false, arguments.enable_thinking = true }", "chat.use = false"),
        ('device = "cuda:1"\ndevice_map = "auto"', "only one of them"),
        ('passage_prompt = { examples = [], example_passage = "Text." }', "without passage_prompt.examples"),
        ('name = "other"', "sets name"),
        ('model = ""', "model: String should have at least 1"),
        ("questions = []", "at least 1 item"),
        ('scoring_grader = "exakt"', "exakt"),
        ("slurm.options.time = 5", "slurm.minutes"),
        ('slurm.options.comment = "two\\nlines"', "slurm.options.comment"),
        ('inside = 3\nmodel = "someone/model"', "inside: Input should be"),
    ],
)
def test_invalid_profile_error_names_the_setting(tmp_path, text, message):
    with pytest.raises(hl.LensError, match=message):
        hl.load_profile(write_profile(tmp_path, text))


def test_model_and_n_shorthands_apply_to_every_study():
    profile = hl.load_profile("paper", model="someone/model", n=30)
    studies = [getattr(profile, name) for name in STUDIES]
    assert all(study.runs == [Run(model="someone/model", n=30)] for study in studies)
    assert (profile.live_model, profile.inside.chunk, profile.ablation.chunk) == ("someone/model", 30, 20)


@pytest.mark.slow
def test_user_data_replaces_all_datasets_and_resolves_relative_to_the_profile(tmp_path):
    (tmp_path / "quiz.csv").write_text("question,answer\nWho?,Ida\n")
    (tmp_path / "facts.csv").write_text("subject,relation,target\nPeru,capital,Lima\n")
    only_questions = hl.load_profile(write_profile(tmp_path, 'questions = "quiz.csv"'))
    assert list_datasets(only_questions) == [str(tmp_path / "quiz.csv"), "starter-closed-book"]
    assert not {"completions", "truthful"} & {
        measurement.name for measurement in list_measurements(only_questions)
    }
    only_facts = hl.load_profile(write_profile(tmp_path, 'extends = "starter"\nfacts = "facts.csv"'))
    assert list_datasets(only_facts) == [str(tmp_path / "facts.csv")]
    assert "generations" not in {measurement.name for measurement in list_measurements(only_facts)}


@pytest.mark.slow
def test_plugin_source_affects_only_dependent_keys(tmp_path):
    def map_keys_to_names(constant, **changes):
        (tmp_path / "plugin.py").write_text(f"LIMIT = {constant}\ndef own(first, second): return LIMIT")
        profile = hl.load_profile("starter", plugins=[tmp_path / "plugin.py"], **changes)
        return {measurement.key: measurement.name for measurement in list_measurements(profile)}

    def find_changed_tables(**changes):
        before, after = map_keys_to_names(1, **changes), map_keys_to_names(2, **changes)
        return {name for key, name in before.items() if key not in after}

    assert find_changed_tables() == set()
    graded_tables = {"grades", "predictions", "state-grades", "detector-predictions", "baseline-scores"}
    assert find_changed_tables(inside={"grader": "own"}) == graded_tables
    assert find_changed_tables(hooks={"blocks.0.hook_in": "own"}) == set(map_keys_to_names(1).values()) - {
        "quoted-facts",
        "quoted-questions",
    }


@pytest.mark.slow
def test_model_directory_revision_is_its_content_and_stays_cached_after_removal(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "config.json").write_text('{"model_type": "gpt2"}')
    profile = hl.load_profile("starter")
    first = resolve_model_spec(profile, str(directory))
    (directory / "model.safetensors").write_text("other weights")
    second = resolve_model_spec(profile, str(directory))
    directory.rename(tmp_path / "elsewhere")
    assert first.revision != second.revision
    assert resolve_model_spec(profile, str(directory)) == second


@pytest.mark.slow
def test_every_book_table_is_shipped():
    shipped = [measurement for measurement in list_measurements(hl.load_profile("book")) if measurement.ships]
    assert [measurement.key for measurement in shipped if measurement.list_missing_chunks()] == []


@pytest.mark.slow
def test_reading_results_needs_no_torch_data_or_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HALLUCINATION_LENS_DATA", "no such directory")
    code = """
import sys
import hallucination_lens as hl
from hallucination_lens.studies import inside, known_facts
profile = hl.load_profile("book")
assert len(inside.read_set(profile, profile.inside.runs[0], "NQ")) >= 300
assert len(known_facts.read_prompts(profile, profile.known_facts.runs[0])) >= 2000
from hallucination_lens.claims import read_claims
from hallucination_lens.studies.catalogue import list_measurements
assert not any(table.list_missing_chunks() for table in list_measurements(profile) if table.ships)
read_claims(profile)
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["book", "paper", "starter"])
def test_scoring_grader_is_match_unless_the_user_sets_a_grader(tmp_path, name):
    def get_graders(*arguments, **changes):
        profile = hl.load_profile(*arguments, **changes)
        return profile.inside.grader, profile.scoring_grader

    assert get_graders(name, n=5) == ("rouge_l", "match")
    assert get_graders(write_profile(tmp_path, f'extends = "{name}"')) == ("rouge_l", "match")
    assert get_graders(name, inside={"grader": "rouge_l"}) == ("rouge_l", "rouge_l")
    assert get_graders(write_profile(tmp_path, f'extends = "{name}"\ninside.grader = "exact"'), n=5) == (
        "exact",
        "exact",
    )
    assert get_graders(name, inside={"grader": "exact"}, scoring_grader="contains") == ("exact", "contains")


def test_sampling_object_with_another_seed_is_rejected():
    with pytest.raises(hl.LensError, match="top-level seed"):
        hl.load_profile(inside={"sampling": hl.Sampling(seed=7)})
    assert hl.load_profile(seed=7, inside={"sampling": {"seed": 7}}).seed == 7


def test_facts_are_rejected_if_the_extended_profile_disabled_their_studies(tmp_path):
    with pytest.raises(hl.LensError, match="facts has no effect"):
        hl.load_profile(write_profile(tmp_path, 'questions = "starter-passages"'), facts="starter-facts")


def test_later_layer_can_select_or_replace_a_pinned_model(tmp_path):
    path = write_profile(
        tmp_path, 'model = "a/first"\npins."a/first".dtype = "float16"\npins."a/second".revision = "v2"'
    )
    assert hl.load_profile(path, model="a/second").pins["a/second"].revision == "v2"


def test_paths_are_resolved_for_auxiliary_models_and_not_for_template_arguments(tmp_path):
    (tmp_path / "nli").mkdir()
    profile = hl.load_profile(
        write_profile(tmp_path, 'semantic.entailment = "nli"\nchat.arguments.text = "mine.toml"')
    )
    assert profile.semantic.entailment == str(tmp_path / "nli")
    assert profile.chat.arguments == {"text": "mine.toml"}


def test_tilde_is_expanded_in_directory_variables(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("HALLUCINATION_LENS_RESULTS", "~/shipped")
    monkeypatch.setenv("HALLUCINATION_LENS_CACHE", "~/cached")
    assert (get_shipped_results_directory(), get_cached_results_directory()) == (
        tmp_path / "shipped",
        tmp_path / "cached/results",
    )


def test_large_read_states_its_cost_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HALLUCINATION_LENS_DATA", "no such directory")
    profile = hl.load_profile(write_profile(tmp_path, "inside.sampling.temperature = 0.7"))
    with pytest.raises(hl.LensError, match=r"3,610 items in 37 chunks\n.*allow_large_runs=True"):
        inside.read_set(profile, profile.inside.runs[0], "NQ")


@pytest.mark.slow
def test_starter_profile_needs_no_opt_in():
    assert (
        0
        < list_missing_work(list_measurements(hl.load_profile("starter")))["items"].max()
        <= MAX_IMPLICIT_ITEMS
    )
