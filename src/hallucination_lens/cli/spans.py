"""The command that fits a span probe."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from .options import load_selected_profile
lazy from ..profile.pins import get_loaded_model, resolve_model_spec
lazy from ..scoring.output_files import OutputFile
lazy from ..scoring.spans import fit_on_responses, load_training_responses
lazy from ..utils.files import expand_path


def fit_spans(
    model: Annotated[str, Option(help="A hub name or directory.")],
    labels: Annotated[
        Path | None,
        Argument(help="A table of question, response and spans. Default: the shipped probe's training data."),
    ] = None,
    out: Annotated[Path, Option(help="The JSON file to write.")] = Path("span-probe.json"),
    force: Annotated[bool, Option("--force", help="Replace a file that this command did not write.")] = False,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "",
    device: Annotated[str, Option(help="cpu, cuda, cuda:1 or mps.")] = "auto",
) -> None:
    """Fit a probe that finds a response's hallucinated words, for `score --span-probe`."""
    profile = load_selected_profile(
        "book", None, model=model, device=device, pins={model: {"dtype": dtype}} if dtype else {}
    )
    output = OutputFile(expand_path(out), "--out", force)
    output.check_destination([expand_path(labels)] if labels else [])
    responses = load_training_responses(labels)
    probe = fit_on_responses(
        get_loaded_model(resolve_model_spec(profile, profile.inside.runs[0].model)), responses
    )
    output.write_content(probe.save)
    echo(f"{probe.describe()}\nWrote {output.path}.")
