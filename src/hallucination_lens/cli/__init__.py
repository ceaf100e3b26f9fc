"""The command line. Commands import the library lazily, so that `--help` is fast."""

import gc
import sys

import typer

from ..errors import LensError
from .results import fetch, run, ship
from .score import score
from .spans import fit_spans
from .verify import verify

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
"""The Typer application, with the commands score, fit-spans, run, fetch, ship and verify."""
for command in (score, fit_spans, run, fetch, ship, verify):
    app.command()(command)


def main() -> None:
    gc.set_threshold(100_000)  # by default, collections take a large share of importing torch
    try:
        app()
    except (LensError, OSError) as error:
        sys.exit(f"Error: {error}")
