"""Device placement without a GPU: CPU tensors that report another device, and refuse to mix with others."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import hallucination_lens as hl
from hallucination_lens.engine.device import ACCELERATOR_SETTINGS
from hallucination_lens.methods import Arm, decode_arms
from hallucination_lens.methods.clipping import build_clipping_hook, compute_percentile_bounds
from hallucination_lens.methods.readings import compute_readings
from hallucination_lens.methods.tuned_lens import collect_states, compute_lens_kl

DEVICE = torch.device("meta")
PROMPTS = ["The capital of France is", "The capital of", "Q"]


class SimulatedDevice(TorchFunctionMode):
    """Applies CUDA's placement rules. A tensor is on the device if it has the attribute `is_on_device`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        placements = [hasattr(tensor, "is_on_device") for tensor in tensors]
        is_on_device = any(placements)
        if name == "__get__" and is_on_device and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name in ("numpy", "__array__") and is_on_device:
            raise TypeError("Cannot convert a device tensor to NumPy.")
        if name in ("__getitem__", "__setitem__", "copy_"):  # indices and copied values may be on the CPU
            if name == "__getitem__" and is_on_device and not placements[0]:
                raise RuntimeError("A CPU tensor has device indices.")
        elif is_on_device and any(t.dim() and not on for t, on in zip(tensors, placements, strict=True)):
            raise RuntimeError(f"{name} mixes CPU and device tensors.")
        devices = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.device)]
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        result = function(*args, **kwargs)
        if devices or name == "cpu":
            is_on_device = DEVICE in devices
            if tensors and result is tensors[0] and is_on_device != placements[0]:
                result = result.clone()
        for leaf in tree_leaves(result) if is_on_device and name != "copy_" else ():
            if isinstance(leaf, torch.Tensor):
                leaf.is_on_device = True
        return result


def run_every_method(model):
    sampling = hl.Sampling(samples=3, temperature=2, max_new_tokens=4)
    generations = hl.generate(model, PROMPTS, sampling, read=True, embedding=hl.Embedding(1, "mean"))
    lens = hl.train_tuned_lens(model, PROMPTS * 20, steps=2)
    states, _ = collect_states(model, PROMPTS, 30)
    hooks = {model.residual_names[1]: build_clipping_hook(compute_percentile_bounds(states[:, 1], 20))}
    arms = [Arm(sampling), Arm(sampling, lambda final: compute_percentile_bounds(model.normalise(final), 20))]
    (clipped,) = decode_arms(model, PROMPTS[:1], arms, hooks=hooks)
    return [
        *(array for generation in generations for array in (generation.gram, generation.reading.curves)),
        compute_readings(model, PROMPTS[:1], [[5, 6, 7]])[0].curves,
        *(completion.scores for completion in clipped.completions[1]),
        hl.lens_curves(model, PROMPTS, [7] * 3, half_steps=True).log_probability,
        hl.lens_curves(model, PROMPTS, [7] * 3, lens=lens).log_probability,
        compute_lens_kl(model, states, lens).numpy(),
        hl.ablation_effects(model, "Lima is", 7),
    ]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2"])
def test_every_method_keeps_its_tensors_on_one_device(get_tiny_model_directory, family, monkeypatch):
    model = hl.load_model(get_tiny_model_directory(family), device="cpu")
    expected = run_every_method(model)
    for tensor in (*model.network.parameters(), *model.network.buffers()):
        tensor.is_on_device = True
    model.device, model.settings, model.onednn_linears = DEVICE, ACCELERATOR_SETTINGS, []
    step = torch.optim.Adam.step

    def step_without_simulation(optimizer):
        with torch._C.DisableTorchFunction():
            step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", step_without_simulation)
    with SimulatedDevice():
        actual = run_every_method(model)
        with pytest.raises(RuntimeError, match="mixes CPU and device"):
            hl.generate(
                model, PROMPTS, hooks={"blocks.0.hook_in": lambda x, nodes: x * torch.ones(model.width)}
            )
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=0.01, atol=0.01)
