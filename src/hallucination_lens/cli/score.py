"""The command that scores a file of questions. Each option sets one key of the profile."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, echo

from ..errors import LensError
from .options import Plugins, ProfileName, load_selected_profile
lazy from ..datasets.readers import read_questions
lazy from ..detectors.abstention import describe_fit
lazy from ..detectors.fitted import FittedDetector, check_error_rate
lazy from ..detectors.span_probe import SpanProbe
lazy from ..profile.schema import Profile
lazy from ..report.page import write_report
lazy from ..scoring.answers import get_main_run
lazy from ..scoring.comparison import compare_models
lazy from ..scoring.output_files import OutputFile
lazy from ..scoring.pipeline import DEFAULT_ERROR_RATE, fit_detector, score_questions
lazy from ..scoring.spans import has_shipped_probe
lazy from ..utils.files import expand_path
lazy from ..utils.table_writer import check_destination, write_table

OptionalText = str | None
RepeatedText = list[str] | None


def _drop_unset(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _parse_assignments(option: str, texts: RepeatedText) -> dict[str, str]:
    pairs = {}
    for text in texts or []:
        name, separator, value = text.partition("=")
        if not separator or name in pairs:
            raise LensError(f"{option} takes NAME=VALUE, once per NAME, but got {text!r}.")
        pairs[name] = value
    return pairs


def _parse_json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text


def _reject_if(condition: object, message: str) -> None:
    if condition:
        raise LensError(message)


def _build_prompt_overrides(instruction: str | None, file: Path | None, no_examples: bool) -> dict[str, Any]:
    _reject_if(file and no_examples, "Give --examples or --no-examples, not both.")
    prompt, examples = _drop_unset(instruction=instruction), read_questions(file) if file else []
    if not all(example.answers for example in examples) or len({example.context for example in examples}) > 1:
        raise LensError(
            f"{file}: every example needs an answer, and all must share one passage or have none."
        )
    if file or no_examples:
        prompt["examples"] = [(example.text, example.answers[0]) for example in examples]
        prompt["example_passage"] = examples[0].context if examples else None
    return {"closed_book_prompt": prompt, "passage_prompt": prompt}


def _build_sampling_overrides(stop: RepeatedText, **settings: float | None) -> dict[str, Any]:
    stop = stop and [text.replace(r"\n", "\n").replace(r"\t", "\t") for text in stop if text]
    return _drop_unset(stop=stop, **settings)


def _build_chat_overrides(
    use: bool | None, template: Path | None, assignments: RepeatedText, end_of_turn: str | None
) -> dict[str, Any]:
    if template or assignments:
        _reject_if(use is False, "--no-chat takes neither --chat-template nor --chat-argument.")
        use = True
    texts = _parse_assignments("--chat-argument", assignments)
    arguments = {name: _parse_json_or_text(text) for name, text in texts.items()}
    return _drop_unset(use=use, template=template, end_of_turn=end_of_turn, arguments=arguments or None)


def _load_scoring_profile(
    name: str | None, plugins: list[Path] | None, model: str | None, dtype: str | None, **overrides: Any
) -> Profile:
    """Load the profile `name`, or the book's. `dtype` applies to `model`, or else to the main model."""
    _reject_if(model is None and name is None, "Name a model with --model.")
    main_model = model or get_main_run(load_selected_profile(name, plugins)).model
    pins = {main_model: {"dtype": dtype}} if dtype else {}
    return load_selected_profile(name or "book", plugins, pins=pins, **_drop_unset(model=model, **overrides))


def score(
    questions: Annotated[
        Path, Argument(help="A table with a column `question`; references and responses are optional.")
    ],
    model: Annotated[
        RepeatedText,
        Option(help="A hub name or directory. Repeat it to compare models. Default: that of --profile."),
    ] = None,
    out: Annotated[
        Path | None, Option(help="A .csv, .tsv, .xlsx, .json, .jsonl or .parquet file. Default: scores.csv.")
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Replace an output file that was edited, or that score did not write.")
    ] = False,
    column: Annotated[
        RepeatedText,
        Option(help="FIELD=HEADER, such as reference=gold. An empty HEADER means none. Repeatable."),
    ] = None,
    encoding: Annotated[
        OptionalText, Option(help="Of the questions file, such as cp1250. Default: detected.")
    ] = None,
    profile: ProfileName = None,
    answer_style: Annotated[
        OptionalText, Option(help="short, sentence or reasoning. Default: short, or sentence for responses.")
    ] = None,
    instruction: Annotated[OptionalText, Option(help="The prompt's first line.")] = None,
    examples: Annotated[Path | None, Option(help="A table of worked examples: question, answer.")] = None,
    no_examples: Annotated[bool, Option("--no-examples", help="Ask with no worked examples.")] = False,
    stop: Annotated[
        RepeatedText, Option(help=r"Text that ends an answer. Repeatable. Default: \n if short. '' for none.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option(help="The longest answer. Default: 20, 256 or 2048, by style.")
    ] = None,
    samples: Annotated[
        int | None, Option(help="K, the samples per question; 0 for single-pass scores. Default: 10.")
    ] = None,
    temperature: Annotated[float | None, Option(help="Of the samples. Default: 0.5.")] = None,
    layer: Annotated[
        int | None, Option(help="The layer that embeds a sample. Default: the middle one.")
    ] = None,
    chat: Annotated[
        bool | None, Option(help="Use the model's chat template. Default: if it has one.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(help="A Jinja file, instead of the model's template.")
    ] = None,
    chat_argument: Annotated[RepeatedText, Option(help="NAME=VALUE for the template. Repeatable.")] = None,
    end_of_turn: Annotated[OptionalText, Option(help="A token that ends the model's turn.")] = None,
    grader: Annotated[
        OptionalText,
        Option(help="match (default), rouge_l, exact, contains, choice, labels, or a plugin's function."),
    ] = None,
    scores: Annotated[
        OptionalText,
        Option(
            help="Detectors' names, with commas between them. "
            "Default: all except mean_token_entropy, p_true, rauq and lapeigvals."
        ),
    ] = None,
    fit: Annotated[
        Path | None, Option(help="Fit a detector on the graded rows, and save it as this JSON file.")
    ] = None,
    one_pass: Annotated[bool, Option("--one-pass", help="With --fit: one that draws no samples.")] = False,
    detector: Annotated[
        Path | None,
        Option(help="A file from --fit, or a shipped detector's name: adds a probability and a decision."),
    ] = None,
    error_rate: Annotated[
        float | None, Option(help="The target among the answers kept. Default: 0.1.")
    ] = None,
    spans: Annotated[bool, Option("--spans", help="Add each answer's doubtful character ranges.")] = False,
    span_probe: Annotated[Path | None, Option(help="A file from fit-spans. Implies --spans.")] = None,
    report: Annotated[
        Path | None, Option(help="Also write this .html page. Implies --spans if the model has a probe.")
    ] = None,
    plugin: Plugins = None,
    hook: Annotated[
        RepeatedText, Option(help="HOOK_POINT=FUNCTION, a function of a plugin. Repeatable.")
    ] = None,
    dtype: Annotated[OptionalText, Option(help="float32, bfloat16 or float16.")] = None,
    device: Annotated[OptionalText, Option(help="cpu, cuda, cuda:1 or mps.")] = None,
    device_map: Annotated[OptionalText, Option(help="'auto' spreads the model over several GPUs.")] = None,
) -> None:
    """Score how likely each response, or else the model's answer, is wrong. A stopped run resumes."""
    detector_names = None if scores is None else scores.replace(",", " ").split()
    _reject_if(fit and detector, "Give --fit or --detector, not both.")
    _reject_if((fit or detector) and model and model[1:], "--fit and --detector take one --model.")
    _reject_if(
        (spans or span_probe or report) and (fit or (model and model[1:])),
        "--spans, --span-probe and --report take one --model, and no --fit.",
    )
    _reject_if(report and report.suffix.lower() not in (".html", ".htm"), "--report must name an .html file.")
    _reject_if(one_pass and not fit, "--one-pass needs --fit.")
    _reject_if(fit and (out or scores), "--fit writes no scores, so it takes neither --out nor --scores.")
    _reject_if(detector_names == [], "--scores needs at least one detector name.")
    _reject_if(device and device_map, "Give --device or --device-map, not both.")
    if error_rate is None:
        error_rate = DEFAULT_ERROR_RATE
    else:
        _reject_if(not (fit or detector), "--error-rate needs --fit or --detector.")
        check_error_rate(error_rate)
    fitted = FittedDetector.load(detector) if detector else None
    _reject_if(
        (one_pass or (fitted and fitted.is_one_pass)) and (samples or temperature is not None),
        "A one-pass detector draws no samples, so it takes neither --samples nor --temperature.",
    )
    _reject_if(samples == 0 and temperature is not None, "--samples 0 draws no samples for --temperature.")

    sampling = _build_sampling_overrides(
        stop, max_new_tokens=max_new_tokens, samples=samples, temperature=temperature
    )
    overrides: dict[str, Any] = _build_prompt_overrides(instruction, examples, no_examples) | {
        "chat": _build_chat_overrides(chat, chat_template, chat_argument, end_of_turn),
        "hooks": _parse_assignments("--hook", hook),
        "inside": _drop_unset(grader=grader, sampling=sampling),
        "answer_style": answer_style,
        "layer": layer,
        "device": device,
        "device_map": device_map,
    }
    profiles = [(m, _load_scoring_profile(profile, plugin, m, dtype, **overrides)) for m in model or ()]
    settings = profiles[0][1] if model else _load_scoring_profile(profile, plugin, None, dtype, **overrides)

    output = OutputFile(expand_path(fit or out or "scores.csv"), "--fit" if fit else "--out", force)
    input_paths = [questions, examples, detector, profile, settings.chat.template, *settings.plugins]
    page = OutputFile(expand_path(report), "--report", force) if report else None
    for destination in filter(None, [output, page]):
        destination.check_destination(map(expand_path, filter(None, [*input_paths, span_probe])))
    read_options: dict[str, Any] = {"columns": _parse_assignments("--column", column), "encoding": encoding}
    if fit:
        fitted = fit_detector(questions, settings, one_pass, **read_options)
        output.write_content(fitted.save)
        echo(f"Grader: {settings.scoring_grader}.\n{describe_fit(fitted, error_rate)}")
    else:
        check_destination(output.path)
        options = dict[str, Any](read_options, detectors=detector_names, fitted=fitted, error_rate=error_rate)
        spans = spans or bool(report and has_shipped_probe(settings))
        options["spans"] = SpanProbe.load(span_probe) if span_probe else spans
        if profiles[1:]:
            scored = compare_models(questions, profiles, **options)
        else:
            scored = score_questions(questions, settings, **options)
        output.write_content(partial(write_table, scored))
        echo(scored.attrs["summary"])
        if page:  # without a probe, a `spans` column is the user's own
            shown = scored if options["spans"] else scored.drop(columns="spans", errors="ignore")
            page.write_content(partial(write_report, shown))
            echo(f"Wrote {page.path}.")
    echo(f"Wrote {output.path}.")
