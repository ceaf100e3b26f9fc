import numpy as np
import pytest
import torch

import hallucination_lens as hl
from hallucination_lens.methods.clipping import FeatureBank, build_clipping_hook, compute_percentile_bounds
from hallucination_lens.methods.sampler import Arm, decode_arms


@pytest.mark.parametrize(("tokens", "percentile"), [(3000, 0.2), (40, 0.2), (1, 0.2), (101, 10), (5, 0)])
def test_bounds_equal_numpys_percentiles(tokens, percentile):
    features = torch.randn(tokens, 6, generator=torch.Generator().manual_seed(0))
    expected = np.percentile(features, [percentile, 100 - percentile], axis=0)
    np.testing.assert_allclose(
        torch.stack(compute_percentile_bounds(features, percentile)), expected, atol=1e-5
    )


def test_the_bank_keeps_the_latest_tokens():
    bank = FeatureBank(torch.arange(5.0)[:, None], size=4)
    bank.add(torch.tensor([[9.0]]))
    assert bank.features.flatten().tolist() == [2, 3, 4, 9]


def test_cached_clipped_decoding_equals_an_uncached_clipped_model(load_model_pair):
    model, plain = load_model_pair("llama")
    prompt, sampling = model.encode("The capital"), hl.Sampling(samples=4, temperature=1, max_new_tokens=6)
    limit = torch.full((model.width,), 0.5, device=model.device)
    arms = [
        Arm(sampling),
        Arm(sampling, (-limit, limit)),
        Arm(sampling, lambda states: (-99 * limit, 99 * limit)),
    ]
    (decoded,) = decode_arms(model, [prompt], arms)
    unclipped, clipped, wide = (
        [completion.tokens for completion in completions] for completions in decoded.completions
    )

    assert clipped[0] == unclipped[0], "the judged answer is not clipped"
    assert clipped[1:] != unclipped[1:]
    assert wide == unclipped, "arms share their random numbers"
    with plain.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0].clamp(-0.5, 0.5)):
        for completion in decoded.completions[1][1:]:
            logits = plain(
                torch.tensor([prompt + completion.tokens], device=plain.device), use_cache=False
            ).logits
            steps = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1).cpu()
            np.testing.assert_allclose(
                [scores[0] for scores in completion.scores],
                steps[range(len(steps)), completion.tokens],
                atol=1e-4,
            )


def test_clipping_a_block_equals_an_uncached_clipped_model(load_model_pair):
    model, plain = load_model_pair("llama")
    prompt, limit = model.encode("The capital"), torch.ones(model.width, device=model.device)
    hooks = {model.residual_names[-2]: build_clipping_hook((-limit, limit))}
    answer = hl.generate(model, [prompt], hl.Sampling(samples=0, max_new_tokens=5), hooks=hooks)[0].answer

    def clip(module, inputs, output):
        return torch.cat([output[:, :1], output[:, 1:].clamp(-1, 1)], dim=1)

    with plain.model.layers[-2].register_forward_hook(clip):
        logits = plain(
            torch.tensor([[*prompt, *answer.token_ids]], device=plain.device), use_cache=False
        ).logits
    best = logits[0, len(prompt) - 1 : -1].log_softmax(dim=-1).max(dim=-1).values.cpu()
    np.testing.assert_allclose(answer.log_probs, best, atol=1e-4)
