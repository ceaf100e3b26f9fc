"""Run the notebooks, each in a fresh kernel. Tracked files change only with --save."""

import argparse
import base64
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

import hallucination_lens as hl
from hallucination_lens.utils.files import expand_path

BOOK_DIRECTORY = Path(__file__).resolve().parent
NOTEBOOK_DIRECTORY = BOOK_DIRECTORY.with_name("notebooks")
NOTEBOOK_PATHS = [*sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), *sorted(BOOK_DIRECTORY.glob("*.ipynb"))]
SUMMARY_NOTEBOOKS = ("14_scoreboard", "intro")  # they read the claims that the others save
PAPER_BY_CHAPTER = {f"{number:02}": "jiang" if number < 8 else "chen" for number in range(2, 12)}
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
PATH_VARIABLES = [f"HALLUCINATION_LENS_{name}" for name in ("CACHE", "DATA", "RESULTS", "PROFILE")]


def execute_notebook(path, options, environment):
    start_time, notebook, skip_message = time.perf_counter(), nbformat.read(path, as_version=4), ""
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code_cells:
        cell.outputs, cell.execution_count = [], None
    if options.figures:
        export_settings = [
            str(expand_path(options.figures).resolve()),
            PAPER_BY_CHAPTER[path.name[:2]],
            path.stem,
            options.width,
        ]
        environment = environment | {"HALLUCINATION_LENS_EXPORT": json.dumps(export_settings)}
    kernel_config = Config({"KernelManager": {"transport_encryption": "auto"}})
    client = NotebookClient(
        notebook,
        config=kernel_config,
        record_timing=False,
        resources={"metadata": {"path": NOTEBOOK_DIRECTORY}},
    )
    try:
        client.execute(env=environment)
    except CellExecutionError as error:
        if error.ename != "NotApplicable":
            raise hl.LensError(
                f"{path.name}: {error.evalue if error.ename == 'LensError' else error}"
            ) from error
        last_cell, skip_message = [cell for cell in code_cells if cell.outputs][-1], f". {error.evalue}"
        last_cell.outputs[-1] = nbformat.v4.new_output("display_data", {"text/markdown": error.evalue})
    for cell in code_cells:
        # Drop progress bars and warnings, which contain local paths.
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("name") != "stderr" and WIDGET_MIME_TYPE not in output.get("data", {})
        ]
    notebook.metadata.pop("widgets", None)
    if options.save:
        nbformat.write(notebook, path)
        for cell in code_cells:
            if "readme-figure" in cell.metadata.get("tags", ()):
                (BOOK_DIRECTORY / "headline.png").write_bytes(
                    base64.b64decode(cell.outputs[0].data["image/png"])
                )
    print(f"{path.name}: {time.perf_counter() - start_time:.0f} s{skip_message}", flush=True)


def execute_notebooks(paths, options, environment):
    for path in paths:
        execute_notebook(path, options, environment)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOK_PATHS)
    parser.add_argument("--profile", help="a shipped profile's name, or a TOML file")
    parser.add_argument("--save", action="store_true", help="keep the outputs in the notebooks")
    parser.add_argument("--empty-cache", action="store_true", help="compute in a temporary cache")
    parser.add_argument("--parallel", action="store_true", help="run the two papers' chapters in parallel")
    parser.add_argument(
        "--figures", type=Path, metavar="DIRECTORY", help="write the papers' figures and tables"
    )
    parser.add_argument("--width", type=float, default=5.5, help="of those figures, in inches")
    options = parser.parse_args()

    environment = dict(os.environ) | (
        {"HALLUCINATION_LENS_PROFILE": options.profile} if options.profile else {}
    )
    hl.load_profile(options.profile)  # validates the profile before any kernel starts
    for name in PATH_VARIABLES:  # the kernels have another working directory
        if (value := environment.get(name)) and (
            not name.endswith("PROFILE") or expand_path(value).is_file()
        ):
            environment[name] = str(expand_path(value).resolve())
    paths = [path for path in options.notebooks if not options.figures or path.name[:2] in PAPER_BY_CHAPTER]
    summary_paths, paths = (
        [path for path in paths if (path.stem in SUMMARY_NOTEBOOKS) == is_summary]
        for is_summary in (True, False)
    )
    path_groups = [paths]
    if options.parallel:
        path_groups = [
            [path for path in paths if (path.name < "08") == is_first] for is_first in (True, False)
        ]
        environment.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // 2)))
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor() as pool:
        environment |= {"HALLUCINATION_LENS_CACHE": cache} if options.empty_cache else {}
        list(pool.map(partial(execute_notebooks, options=options, environment=environment), path_groups))
        execute_notebooks(summary_paths, options, environment)


if __name__ == "__main__":
    try:
        main()
    except hl.LensError as error:
        sys.exit(f"Error: {error}")
