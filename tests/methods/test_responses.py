"""Teacher-forced responses against plain transformers."""

import numpy as np
import pytest
import torch
from tiny_models import EOS, FAMILIES

import hallucination_lens as hl

PROMPTS = ["Q: Where?\nA:", "Q: Where?\nA:", "Q: Who?\n"]
RESPONSES = ["In Lima.\nThat is in Peru, on the coast.", "In Rome", "Ann <eos> Lee"]


@pytest.mark.parametrize("family", FAMILIES)
def test_response_scores_and_states_equal_a_plain_pass(load_model_pair, family):
    model, plain = load_model_pair(family)
    generations = hl.generate(
        model, PROMPTS, hl.Sampling(2, max_new_tokens=3), responses=RESPONSES, read=True
    )
    for prompt, response, generation in zip(PROMPTS, RESPONSES, generations, strict=True):
        answer, start = generation.answer, len(model.encode(prompt))
        tokens = model.tokenizer.encode(
            prompt + " " * prompt.endswith(":") + response, split_special_tokens=True
        )
        output = plain(torch.tensor([tokens], device=plain.device), output_hidden_states=True)
        log_probs = output.logits[0, start - 1 : -1].log_softmax(dim=-1).cpu()
        assert (answer.text, list(answer.token_ids), answer.finished) == (response, tokens[start:], True)
        assert EOS not in answer.token_ids
        np.testing.assert_allclose(
            answer.log_probs, log_probs[range(len(log_probs)), tokens[start:]], atol=5e-4
        )
        state = torch.nn.functional.rms_norm(output.hidden_states[2][0, -1], [model.width])
        np.testing.assert_allclose(generation.reading.states[1], state.cpu(), atol=1e-3)


def test_responses_leave_the_samples_unchanged(load_model_pair):
    model, sampling = load_model_pair("llama")[0], hl.Sampling(4, temperature=2, max_new_tokens=5)
    supplied, generated = (
        hl.generate(model, PROMPTS, sampling, responses=used) for used in (RESPONSES, None)
    )
    for left, right in zip(supplied, generated, strict=True):
        assert [sample.token_ids for sample in left.samples] == [sample.token_ids for sample in right.samples]
        np.testing.assert_allclose(left.gram, right.gram, rtol=1e-3)


@pytest.mark.slow
def test_supplying_the_greedy_text_reproduces_its_tokens_and_scores(load_model_pair):
    model, greedy = load_model_pair("smol")[0], hl.Sampling(samples=0)
    prompts = ["Q: What is the capital of Peru?\nA:", "The war ended in"]
    answers = [generation.answer for generation in hl.generate(model, prompts, greedy)]
    supplied = hl.generate(model, prompts, greedy, responses=[answer.text for answer in answers])
    for answer, generation in zip(answers, supplied, strict=True):
        assert generation.answer.token_ids == answer.token_ids
        np.testing.assert_allclose(generation.answer.log_probs, answer.log_probs, atol=1e-3)


@pytest.mark.parametrize(
    ("responses", "message"),
    [([" "], "Response 0 is empty"), (["x" * 1020], "reads at most 1024"), ([], "one response for each")],
)
def test_invalid_response_is_refused(load_model_pair, responses, message):
    with pytest.raises(hl.LensError, match=message):
        hl.generate(load_model_pair("llama")[0], PROMPTS[:1], responses=responses)
