"""Lenses and ablations against plain hooked forward passes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES
from torch.utils._python_dispatch import TorchDispatchMode

import hallucination_lens as hl
from hallucination_lens.engine import cpu_linear
from hallucination_lens.methods.ablation import scan_ablations
from hallucination_lens.methods.tuned_lens import collect_states, compute_lens_kl, fit_lens

PROMPTS = ["The capital of Peru is", "Q", "The capital of Peru is", "The capital"]
TARGETS = [10, 20, 30, 40]
TEXTS = [f"{number} squared is {number**2}, and its cube is {number**3}." for number in range(60)]


def find_final_norm(plain):
    names = ("norm", "ln_f", "final_layer_norm")
    return next(
        module for name, module in reversed(list(plain.named_modules())) if is_final_norm(name, names)
    )


def is_final_norm(name, names):
    return name.split(".")[-1] in names and not any(part.isdigit() for part in name.split("."))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_point_equals_a_logit_lens_made_with_plain_transformers(load_model_pair, family):
    model, plain = load_model_pair(family)
    curves = hl.lens_curves(model, PROMPTS, TARGETS)
    for row, (prompt, target) in enumerate(zip(PROMPTS, TARGETS, strict=True)):
        output = plain(torch.tensor([model.encode(prompt)], device=plain.device), output_hidden_states=True)
        logits = plain.get_output_embeddings()(
            find_final_norm(plain)(torch.cat(output.hidden_states[:-1])[:, -1])
        )
        logits /= getattr(plain.config, "logits_scaling", 1)
        if cap := getattr(plain.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        logits = torch.cat([logits, output.logits[:, -1]]).cpu()
        np.testing.assert_allclose(curves.probability[row], logits.softmax(dim=-1)[:, target], rtol=2e-3)
        assert (
            curves.rank[row].tolist() == (logits.argsort(descending=True).argsort()[:, target] + 1).tolist()
        )
        assert curves.top_token[row].tolist() == logits.argmax(dim=-1).tolist()


@pytest.mark.parametrize("family", ["llama", "neox-parallel", "neox-serial"])
def test_half_steps_read_the_input_plus_attention(load_model_pair, family):
    model, plain = load_model_pair(family)
    block, observed = plain.base_model.layers[1], {}
    attention = block.self_attn if family == "llama" else block.attention
    with (
        block.register_forward_pre_hook(lambda module, inputs: observed.update(input=inputs[0])),
        attention.register_forward_hook(lambda module, inputs, output: observed.update(attention=output[0])),
    ):
        plain(torch.tensor([model.encode(PROMPTS[0])], device=plain.device))
    logits = plain.get_output_embeddings()(find_final_norm(plain)(observed["input"] + observed["attention"]))

    halves = hl.lens_curves(model, PROMPTS, TARGETS, half_steps=True).log_probability
    assert halves[0, 3] == pytest.approx(logits[0, -1].log_softmax(dim=-1)[TARGETS[0]].item(), abs=1e-4)
    np.testing.assert_allclose(
        halves[:, ::2], hl.lens_curves(model, PROMPTS, TARGETS).log_probability, atol=1e-4
    )


@pytest.mark.slow
def test_a_prompt_gives_the_same_alone_and_beside_a_long_one(load_model_pair):
    model, _ = load_model_pair("smol")
    prompts, greedy = (
        ["Paris is in", "Long ago, " * 30 + "the capital of Italy was"],
        hl.Sampling(0, max_new_tokens=10),
    )
    alone, together = (hl.lens_curves(model, used, ["France"] * len(used)) for used in (prompts[:1], prompts))
    np.testing.assert_allclose(alone.log_probability[0], together.log_probability[0], atol=2e-3)
    alone, together = (hl.generate(model, used, greedy)[0].answer for used in (prompts[:1], prompts))
    assert alone.token_ids == together.token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "target", "model_input", "token"),
    [
        ("It is", "Paris", "It is", " Paris"),
        ("It is", " Paris", "It is", " Paris"),
        ("It is ", "Paris", "It is", " Paris"),
        ("It is:\n", "Paris", "It is:\n", "Paris"),
        ("In", "1850", "In ", "1"),
        ("In ", "1850", "In ", "1"),
        ("The ticket costs $", "20", "The ticket costs $", "2"),
        ("It costs 20 €", "and", "It costs 20 €", " and"),
        ('The film is called "', "Jaws", 'The film is called "', "J"),
        ('The film "Jaws"', "was", 'The film "Jaws"', " was"),
        ("The capital (", "Rome", "The capital (", "Rome"),
        ("She is Anglo-", "Irish", "She is Anglo-", "Irish"),
        ("Pi is 3.", "14", "Pi is 3.", "1"),
        ("It is Rome", ".", "It is Rome", "."),
        ("<|im_start|>", "user", "<|im_start|>", "user"),
    ],
)
@pytest.mark.parametrize("as_ids", [False, True])
def test_text_target_is_the_token_written_after_the_prompt(
    load_model_pair, prompt, target, model_input, token, as_ids
):
    model, _ = load_model_pair("smol")
    tokens, tracked = model.resolve_target(model.encode(prompt) if as_ids else prompt, target)
    assert (tokens, model.decode_token(tracked)) == (model.tokenizer.encode(model_input), token)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["北京", "南京"])
def test_unspaced_script_target_follows_the_prompt_directly(load_model_pair, target):
    model, _ = load_model_pair("smol")
    prompt, joined = (model.tokenizer.encode("中国的首都是" + suffix) for suffix in ("", target))
    assert model.resolve_target("中国的首都是", target) == (prompt, joined[len(prompt)])


@pytest.mark.slow
def test_trailing_space_does_not_change_the_curve(load_model_pair):
    curves = hl.lens_curves(
        load_model_pair("smol")[0], ["The capital of Italy is", "The capital of Italy is "], ["Rome"] * 2
    )
    assert curves.rank[:, -1].max() < 5
    np.testing.assert_array_equal(*curves.log_probability)


@pytest.mark.parametrize(
    ("targets", "message"),
    [([1], "one target for each"), ([1, " "], "no visible token"), ([1, 999], "vocabulary")],
)
def test_bad_targets_are_refused(load_model_pair, targets, message):
    with pytest.raises(hl.LensError, match=message):
        hl.lens_curves(load_model_pair("llama")[0], PROMPTS[:2], targets)


@pytest.mark.parametrize("family", FAMILIES)
def test_ablations_equal_one_hooked_pass_per_site(load_model_pair, family, monkeypatch):
    model, _ = load_model_pair(family)
    tokens = torch.tensor([model.encode("Lima is")])
    intact = model.bridge(tokens)[0, -1].softmax(dim=-1)
    target = int(intact.argmax())

    expected = np.zeros((2, model.layers, tokens.shape[1]))
    for module, layer, position in np.ndindex(expected.shape):
        keep = (torch.arange(tokens.shape[1], device=model.device) != position)[:, None]
        hook = f"blocks.{layer}.hook_{('attn', 'mlp')[module]}_out", lambda x, hook, keep=keep: x * keep
        ablated = model.bridge.run_with_hooks(tokens, fwd_hooks=[hook])[0, -1].softmax(dim=-1)
        expected[module, layer, position] = intact[target] - ablated[target]

    layer_node_count = tokens.shape[1] * (tokens.shape[1] + 1)
    # A part of a layer in each pass, two layers, and all of them.
    for batch_size in (40, 4 * layer_node_count, 2 * model.layers * layer_node_count):
        monkeypatch.setattr(model, "settings", replace(model.settings, batch_size=batch_size))
        np.testing.assert_allclose(hl.ablation_effects(model, "Lima is", target), expected, atol=2e-5)
    assert (np.abs(expected[:, :, -1]) > 1e-6).all(), "zeroing any module changes the output"


def test_one_scan_serves_several_targets_and_chosen_positions(load_model_pair):
    model, _ = load_model_pair("llama")
    scan = scan_ablations(model, model.encode("Lima is"), [3, 4], positions=[0, 5])
    np.testing.assert_allclose(
        scan[1][..., [0, 5]], hl.ablation_effects(model, "Lima is", 4)[..., [0, 5]], atol=1e-6
    )
    assert np.isnan(scan[..., 1]).all()


@pytest.mark.parametrize("family", FAMILIES)
def test_one_call_trains_a_lens_that_beats_the_logit_lens_at_every_layer(load_model_pair, family):
    model, _ = load_model_pair(family)
    lens = hl.train_tuned_lens(model, TEXTS[:50], steps=10)
    held_out, _ = collect_states(model, TEXTS[50:], 1000)
    assert (
        compute_lens_kl(model, held_out, lens).mean(dim=0) < compute_lens_kl(model, held_out).mean(dim=0)
    ).all()
    tuned, logit = (hl.lens_curves(model, PROMPTS, TARGETS, lens=used) for used in (lens, None))
    np.testing.assert_allclose(tuned.log_probability[:, -1], logit.log_probability[:, -1], atol=1e-5)


def test_kl_equals_torchs_and_the_steps_lower_it(load_model_pair):
    model, _ = load_model_pair("llama")
    states, lengths = collect_states(model, TEXTS, 1500)
    assert len(states) == sum(lengths) == 1500
    final, early = (torch.distributions.Categorical(logits=model.readout(states[:, at])) for at in (-1, 1))
    torch.testing.assert_close(
        compute_lens_kl(model, states)[:, 1], torch.distributions.kl_divergence(final, early).cpu()
    )
    ridge, refined = (
        compute_lens_kl(model, states, fit_lens(model, states, steps)).mean() for steps in (0, 40)
    )
    assert refined < ridge


def test_position_zero_is_left_out_of_training(load_model_pair):
    model, plain = load_model_pair("llama")
    states, _ = collect_states(model, ["abc"], 100)
    embedded = plain.get_input_embeddings()(torch.tensor(model.encode("bc"), device=plain.device))
    torch.testing.assert_close(states[:, 0], embedded.cpu())


@pytest.mark.slow
def test_a_saved_lens_loads_and_is_refused_on_another_model(load_model_pair, tmp_path):
    model, _ = load_model_pair("llama")
    lens = hl.train_tuned_lens(model, TEXTS, steps=1)
    lens.save(tmp_path / "lens.safetensors")
    loaded = hl.TunedLens.load(tmp_path / "lens.safetensors")
    before, after = (hl.lens_curves(model, PROMPTS, TARGETS, lens=used) for used in (lens, loaded))
    np.testing.assert_allclose(before.log_probability, after.log_probability, atol=1e-6)
    with pytest.raises(hl.LensError, match="was trained on"):
        hl.lens_curves(load_model_pair("mistral")[0], PROMPTS, TARGETS, lens=loaded)
    (tmp_path / "lens.safetensors").write_bytes(b"not a lens")
    with pytest.raises(hl.LensError, match="Cannot read"):
        hl.TunedLens.load(tmp_path / "lens.safetensors")


def test_a_models_own_hooks_stay_active_in_an_ablation(load_model_pair):
    model, _ = load_model_pair("llama")
    prompt, name = model.encode("abcd"), "blocks.0.hook_mlp_out"

    def edit_nodes(activation, nodes):
        activation[:, nodes.ends_prompt] *= 3

    def probability(*zeroed):
        hooks = [(name, lambda x, hook: x.index_copy(1, x.new_tensor([3]).long(), 3 * x[:, 3:]))]
        hooks += [(point, lambda x, hook: x.index_fill(1, x.new_tensor([1]).long(), 0)) for point in zeroed]
        tokens = torch.tensor([prompt], device=model.device)
        return model.bridge.run_with_hooks(tokens, fwd_hooks=hooks)[0, -1].softmax(dim=-1)[7].item()

    effects = hl.ablation_effects(model.with_hooks({name: edit_nodes}), prompt, 7)
    expected = [probability() - probability(point) for point in model.module_names("attn")]
    assert effects[0, :, 1] == pytest.approx(expected, rel=1e-2, abs=1e-7)
    assert not np.allclose(effects, hl.ablation_effects(model, prompt, 7))


def test_lens_training_multiplies_in_float32_if_the_cpu_emulates_bfloat16(
    get_tiny_model_directory, monkeypatch
):
    monkeypatch.setattr(cpu_linear, "_has_native_kernel", lambda dtype: dtype == torch.float32)
    model, dtypes = hl.load_model(get_tiny_model_directory("llama"), "bfloat16", device="cpu"), set()

    class ProductRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
                dtypes.add(args[-1].dtype)
            return operator(*args, **kwargs or {})

    states, _ = collect_states(model, TEXTS, 300)
    with ProductRecorder():
        fit_lens(model, states, steps=2)
    assert dtypes == {torch.float32}
