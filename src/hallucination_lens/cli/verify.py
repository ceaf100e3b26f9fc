"""The command that checks the shipped results."""

import secrets
from typing import Annotated

from typer import Exit, Option, echo

from ..errors import LensError
from .options import load_selected_profile
lazy from ..verify import levels


def verify(
    level: Annotated[
        list[int] | None,
        Option(
            min=1, max=3, help="1 is offline, 2 needs the models and data, 3 the main model. All by default."
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, help="Picks the items. A new one each time by default.")
    ] = None,
    record: Annotated[
        bool,
        Option("--record", help="If levels 1 and 2 pass, mark the edited rules that they check as current."),
    ] = False,
) -> None:
    """Check the shipped results. Exits with 1 if a level fails, and else with 2 if one could not run."""
    if record and not {1, 2} <= set(level or levels.TITLES):
        raise LensError("--record requires levels 1 and 2.")
    profile, seed = load_selected_profile("book", None), secrets.randbelow(10**6) if seed is None else seed
    outcomes = {}
    for number in sorted(set(level or levels.TITLES)):
        echo(f"Level {number}: {levels.TITLES[number]}" + f" (--seed {seed})" * (number > 1))
        outcomes[number] = levels.run_level(profile, number, seed, echo)
    echo(" ".join(f"Level {number}: {outcomes.get(number, 'not asked for')}." for number in levels.TITLES))
    if record and set(outcomes.values()) == {"passed"}:
        echo(f"Recorded the current rules in {levels.record_rules(profile)} tables.")
    raise Exit(1 if "FAILED" in outcomes.values() else 2 if "skipped" in outcomes.values() else 0)
