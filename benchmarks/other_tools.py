"""lm-polygraph and tuned-lens, which are installed in a separate virtual environment.

`PeerProcess` runs this file there as a subprocess, and sends it one line of JSON per request.
"""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

PYTHON = Path(__file__).parents[1] / ".venv-peers" / ("Scripts" if os.name == "nt" else "bin") / "python"


class PeerProcess:
    def __init__(self, tool, model):
        command = [PYTHON, __file__, tool, model.name, model.revision, str(model.dtype), str(model.device)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        self.process.stdout.readline()  # blocks until the model is loaded
        return self.run

    def __exit__(self, *_):
        self.process.communicate()

    def run(self, items, batch_size):
        print(json.dumps([items, batch_size]), file=self.process.stdin, flush=True)
        if self.process.stdout.readline().strip() != str(len(items)):
            raise RuntimeError(f"The peer process did not return {len(items)} results.")


def build_polygraph_runner(network, tokenizer):
    from lm_polygraph import UEManager, WhiteboxModel
    from lm_polygraph.defaults.register_default_stat_calculators import register_default_stat_calculators
    from lm_polygraph.estimators import EigenScore
    from lm_polygraph.utils.builder_enviroment_stat_calculator import BuilderEnvironmentStatCalculator
    from lm_polygraph.utils.dataset import Dataset
    from lm_polygraph.utils.generation_parameters import GenerationParameters

    parameters = GenerationParameters(0.5, top_k=5, top_p=0.99, stop_strings=["\n"], max_new_tokens=20)
    model = WhiteboxModel(network, tokenizer, network.name_or_path, generation_parameters=parameters)

    def run(prompts, batch_size):
        manager = UEManager(
            Dataset(prompts, [""] * len(prompts), batch_size=batch_size),
            model,
            [EigenScore()],
            available_stat_calculators=register_default_stat_calculators("Whitebox"),
            builder_env_stat_calc=BuilderEnvironmentStatCalculator(model),
            generation_metrics=[],
            ue_metrics=[],
            processors=[],
            ignore_exceptions=False,
            verbose=False,
            max_new_tokens=20,
        )
        manager()
        return manager.estimations["sequence", "EigenScore"]

    return run


def build_tuned_lens_runner(network, tokenizer):
    from tuned_lens.nn.lenses import LogitLens
    from tuned_lens.plotting import PredictionTrajectory

    lens = LogitLens.from_model(network)

    def compute_curve(prompt, target):
        trajectory = PredictionTrajectory.from_lens_and_model(lens, network, tokenizer.encode(prompt))
        last_log_probs = trajectory.log_probs[:, -1]
        return last_log_probs[:, target], (last_log_probs > last_log_probs[:, target, None]).sum(axis=1)

    return lambda pairs, batch_size: [compute_curve(*pair) for pair in pairs]


def serve_requests(tool, name, revision, dtype, device):
    import torch
    import transformers

    response_stream = sys.stdout
    with redirect_stdout(sys.stderr):
        # lm-polygraph reads attention weights, which only the eager implementation gives.
        attention = "eager" if tool == "lm-polygraph" else None
        network = transformers.AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=getattr(torch, dtype.split(".")[1]), attn_implementation=attention
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, padding_side="left")
        run = {"lm-polygraph": build_polygraph_runner, "tuned-lens": build_tuned_lens_runner}[tool](
            network.to(device), tokenizer
        )
        print("ready", file=response_stream, flush=True)
        for line in sys.stdin:
            print(len(run(*json.loads(line))), file=response_stream, flush=True)


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
