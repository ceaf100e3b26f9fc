"""Readings of answers, against plain forward passes."""

import numpy as np
import pytest
import torch

import hallucination_lens as hl
from hallucination_lens.methods.readings import compute_readings


def test_reading_equals_a_plain_forward_pass_over_prompt_and_answer(load_model_pair):
    model, plain = load_model_pair("llama")
    prompt, answer = model.encode("Who is"), model.encode(" Ida")
    reading = compute_readings(model, ["Who", prompt], [[5], answer])[1]
    output = plain(torch.tensor([prompt + answer], device=model.device), output_hidden_states=True)
    before_each = slice(len(prompt) - 1, -1)
    logits = [plain.lm_head(plain.model.norm(state[0, before_each])) for state in output.hidden_states[:-1]]
    curves = torch.stack([*logits, output.logits[0, before_each]]).log_softmax(-1)[:, range(4), answer].cpu()
    np.testing.assert_allclose(reading.curves, [curves[:, 0], curves.mean(dim=1)], atol=1e-3)
    state = output.hidden_states[2][0, -1].cpu()
    np.testing.assert_allclose(reading.states[1], state / state.square().mean().sqrt(), atol=1e-3)


@pytest.mark.parametrize("samples", [0, 3])
def test_reading_during_generation_equals_teacher_forced_reading(load_model_pair, samples):
    model, prompts = load_model_pair("gpt2")[0], ["Who is", "Who is it"]
    generations = hl.generate(model, prompts, hl.Sampling(samples=samples, max_new_tokens=4), read=True)
    for generation, expected in zip(
        generations,
        compute_readings(model, prompts, [item.answer.token_ids for item in generations]),
        strict=True,
    ):
        np.testing.assert_allclose(generation.reading.curves, expected.curves, atol=1e-3)
        np.testing.assert_allclose(generation.reading.states, expected.states, atol=1e-3)


@pytest.mark.parametrize("samples", [0, 2])
def test_state_reading_pools_the_states_of_a_plain_forward_pass(load_model_pair, samples):
    model, plain = load_model_pair("llama")
    prompt, answer, sampling = model.encode("Who is"), model.encode(" Ida"), hl.Sampling(samples=samples)
    (generation,) = hl.generate(model, [prompt], sampling, read="states", responses=[answer])
    output = plain(torch.tensor([prompt + answer], device=model.device), output_hidden_states=True)
    states = output.hidden_states[2][0].cpu()
    states /= states.square().mean(dim=1, keepdim=True).sqrt()
    expected = torch.stack([states[-1], states[len(prompt) :].mean(dim=0), states[len(prompt) - 1]])
    np.testing.assert_allclose(generation.reading.states[1::3], expected, atol=1e-3)
