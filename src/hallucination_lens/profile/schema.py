"""The schema of a profile, which names each study's models, data, prompts, sizes and settings."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, StrictInt, model_validator

from ..datasets.prompts import PromptFormat
from ..engine.dtypes import DtypeName
from ..generation import Sampling

FACT_STUDIES = ("known_facts", "ablation")
QUESTION_STUDIES: dict[str, Callable[[Profile], list[str]]] = {
    "inside": lambda profile: [*profile.inside.sets, *profile.inside.variants, profile.semantic.set],
    "clipping": lambda profile: [*profile.clipping.sets, *profile.clipping.calibration],
    "sweeps": lambda profile: [profile.sweeps.samples_set, profile.sweeps.settings_set],
    "truthful": lambda profile: [profile.truthful.set],
}
"""For each study of questions, a function that lists the names of its sets."""
STUDIES = (*FACT_STUDIES, *QUESTION_STUDIES)
"""The sections of a profile that have `runs`."""
SEED_ERROR = "inside.sampling.seed differs from seed. Set the top-level seed, which also seeds the samples"
AnswerStyle = Literal["short", "sentence", "reasoning"]
Percentile = Annotated[float, Field(ge=0, lt=50)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Pin(Section):
    revision: str | None = None
    dtype: DtypeName = "auto"


class Run(Section):
    """A model and the number of items that it is measured on.

    Attributes:
        model: A Hugging Face model id or a local directory.
        n: The number of facts, or of questions per set. The default, None, selects all.
    """

    model: str
    n: PositiveInt | None = None

    def at_most(self, n: int | None) -> Run:
        """Return a copy with a limited item count.

        Args:
            n: The upper bound on `n`, or None for no additional bound.
        """
        return Run(model=self.model, n=min(filter(None, [self.n, n]), default=None))


type Runs = list[Run]
"""The first run is the main model's. An empty list disables the study."""


class KnownFacts(Section):
    facts: str
    runs: Runs
    chunk: PositiveInt
    max_new_tokens: PositiveInt


class LensTraining(Section):
    text: str
    """A data set or file, or "sampled" for text drawn from the model itself."""
    held_out_text: str
    tokens: PositiveInt
    held_out_tokens: PositiveInt
    steps: PositiveInt


class Ablation(Section):
    runs: Runs
    chunk: PositiveInt


class QuestionSet(Section):
    source: str
    history: bool = True
    """Whether a dialogue's earlier turns go before the question."""


class Inside(Section):
    sets: Annotated[list[str], Field(min_length=1)]
    variants: list[str]
    """Additional sets, for the first run only."""
    variants_n: PositiveInt | None = None
    runs: Runs
    chunk: PositiveInt
    encoder: str
    sampling: Sampling
    grader: str = "rouge_l"


class Clipping(Section):
    sets: Annotated[list[str], Field(min_length=1)]
    calibration: list[str]
    """For each set, another whose prompts fill the bank at the start of each chunk."""
    runs: Runs
    block_n: PositiveInt
    bank: PositiveInt
    percentile: Percentile
    percentiles: list[Percentile] = [0.2, 1.0, 2.0, 5.0]
    """For the first run's sweep over percentiles. An empty list disables it."""
    percentiles_n: PositiveInt = 500
    update_every: PositiveInt


class Sweeps(Section):
    runs: Runs
    samples_set: str
    samples: list[Annotated[int, Field(ge=2)]]
    settings_set: str
    temperatures: list[float]
    top_ks: list[int]


class Truthful(Section):
    set: str
    runs: Runs
    shots: list[PositiveInt]
    max_new_tokens: PositiveInt


class Semantic(Section):
    set: str
    n: PositiveInt
    cost_n: PositiveInt
    entailment: str | None = None
    bertscore: str | None = None
    bertscore_layer: PositiveInt = 9


class Better(Section):
    n: PositiveInt
    """Facts of the main model whose prompts are also sampled."""
    questions_n: PositiveInt | None = None
    """Questions of each set that the fitted detectors use. Their answers run a second time."""


class Chat(Section):
    use: bool | None = None
    """Unset, a study uses the template only if one of the next three is set, and `score` always does."""
    template: str | None = None
    """A Jinja file that overrides the model's chat template."""
    arguments: dict[str, Any] = {}
    end_of_turn: str | None = None
    instruction: str = "Answer each question in a few words, with no full sentence."
    """Overrides the closed-book instruction, which chat models answer in full sentences."""

    @property
    def is_enabled(self) -> bool:
        return bool(self.template or self.arguments or self.end_of_turn) if self.use is None else self.use

    def apply_scoring_default(self) -> Chat:
        """Return a copy that uses the template unless `use` is false, as `score` does."""
        return self.model_copy(update={"use": self.use is not False})


_SBATCH_OPTIONS = {"time": "minutes", "mem": "memory_gb", "cpus-per-task": "cpus", "gpus-per-node": "gpus"}
_SBATCH_OPTIONS |= {"array": "jobs_at_once"} | {
    key: key for key in ("partition", "account", "qos", "constraint")
}


class Slurm(Section):
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    options: dict[
        Annotated[str, Field(pattern=r"^\w[\w-]*$")],
        Annotated[str, Field(pattern="^.+$")] | StrictInt | Literal[True],
    ] = {}
    """Other long options of `sbatch`, without the leading dashes. `true` passes a flag with no value."""
    gpus: NonNegativeInt = 0
    cpus: PositiveInt = 4
    memory_gb: NonNegativeInt = 16
    minutes: PositiveInt = 120
    chunks_per_job: PositiveInt = 10
    jobs_at_once: PositiveInt = 32

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for option in self.options:
            if key := _SBATCH_OPTIONS.get(option.replace("_", "-")):
                raise ValueError(f"set slurm.{key} instead of slurm.options.{option}")
        return self


class Profile(Section):
    """Every setting of a run of the book. Create one with `load_profile`.

    Attributes:
        name: The name of a shipped profile, or the path of the file.
        seed: Seeds the order of items and the samples.
        live_model: The small model that notebooks run interactively.
        pins: The revision and dtype of each model, by name.
        known_facts: The study of fact recall. In each study, the first of `runs` is the main model.
        tuned_lens: The text and size of the tuned lens's training.
        ablation: The study of module ablations.
        sets: The question sets, by name.
        closed_book_prompt: The prompt format of questions without a passage.
        passage_prompt: The prompt format of questions with a passage.
        inside: The main detection study, with the sampling settings and the grader.
        clipping: The study of feature clipping.
        sweeps: The study of sample counts, temperatures and top-k values.
        truthful: The few-shot TruthfulQA study.
        semantic: The detectors that require a second model.
        better: The sizes of the fitted detectors' study.
        scoring_grader: The grader of `score`, `score_questions` and `fit_detector`; "match" by default.
            A user's `inside.grader` also sets it.
        answer_style: For scoring only: "short", "sentence" or "reasoning". The default is that of a fitted
            detector, or else "short" for generated answers and "sentence" for supplied responses.
        layer: For scoring only: the residual state that embeds a sample. The default is the middle one.
        chat: The chat template settings.
        plugins: The paths of plugin files.
        hooks: The name of a plugin function for each hook point.
        device: A torch device, or "auto", the default.
        device_map: A transformers device map, to shard a model across devices.
        slurm: The resources of cluster jobs.
        allow_large_runs: Whether reading a table may start a large computation; false by default.
    """

    name: str
    seed: Annotated[int, Field(ge=0)]
    live_model: str
    pins: dict[str, Pin]
    known_facts: KnownFacts
    tuned_lens: LensTraining
    ablation: Ablation
    sets: dict[str, QuestionSet]
    closed_book_prompt: PromptFormat
    passage_prompt: PromptFormat
    inside: Inside
    clipping: Clipping
    sweeps: Sweeps
    truthful: Truthful
    semantic: Semantic
    better: Better
    scoring_grader: str = "match"
    answer_style: AnswerStyle | None = None
    layer: NonNegativeInt | None = None
    chat: Chat = Chat()
    plugins: list[str] = []
    hooks: dict[str, str] = {}
    device: str = "auto"
    device_map: str | None = None
    slurm: Slurm = Slurm()
    allow_large_runs: bool = False
    _given_keys: frozenset[str] = frozenset()
    """The dotted keys that the user set. They take precedence over the defaults of an answer style."""
    _model: Any = None
    """The user's `Model`, if the studies name one."""

    @property
    def sets_in_use(self) -> list[str]:
        """The names of the question sets of every study that has runs."""
        active = [list_sets for study, list_sets in QUESTION_STUDIES.items() if getattr(self, study).runs]
        return list(dict.fromkeys(name for list_sets in active for name in list_sets(self)))

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if unknown := [name for name in self.sets_in_use if name not in self.sets]:
            raise ValueError(f"the set {unknown[0]!r} is not under [sets], which has {', '.join(self.sets)}")
        if len(self.clipping.sets) != len(self.clipping.calibration):
            raise ValueError("clipping needs one calibration set for each of its sets")
        for name, calibration in zip(self.clipping.sets, self.clipping.calibration, strict=True):
            if self.clipping.runs and self.sets[name].source == self.sets[calibration].source:
                raise ValueError(
                    f"clipping on {name} must be calibrated on other questions than it evaluates"
                )
        if self.inside.sampling.samples == 1:
            raise ValueError("inside.sampling.samples must be 0, or 2 or more: EigenScore compares samples")
        if self.inside.sampling.seed not in (0, self.seed):
            raise ValueError(SEED_ERROR)
        return self

    def dump_study_settings(self) -> dict[str, Any]:
        """Return the non-default settings that select the studies' tables, wherever they are computed."""
        excluded = {"name", "device", "device_map", "slurm", "allow_large_runs", "scoring_grader"}
        return self.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
