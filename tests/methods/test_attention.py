"""Attention patterns against plain transformers."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from tiny_models import FAMILIES

import hallucination_lens as hl
from hallucination_lens.methods.attention import stream_attention

PAIRS = [(list(range(40, 45)), [63]), (list(range(40, 50)), [60, 61, 62])]


def assert_same_patterns(model, plain, layers, pairs=PAIRS):
    patterns = defaultdict(dict)

    def store_pattern(index, layer, pattern):
        patterns[index][layer] = pattern

    states = dict(stream_attention(model, pairs, layers, store_pattern, [1]))
    for index, (prompt, continuation) in enumerate(pairs):
        tokens = torch.tensor([prompt + continuation], device=plain.device)
        expected = plain(tokens, output_attentions=True, output_hidden_states=True)
        assert list(patterns[index]) == layers
        for layer in layers:
            np.testing.assert_allclose(patterns[index][layer], expected.attentions[layer][0].cpu(), atol=1e-4)
        expected_states = expected.hidden_states[1][0, len(prompt) - 1 :].cpu()
        np.testing.assert_allclose(states[index][:, 0], expected_states, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_patterns_of_a_padded_batch_equal_transformers(load_model_pair, family):
    assert_same_patterns(*load_model_pair(family), [0, 2])


def test_patterns_follow_the_models_hooks(load_model_pair):
    model, plain = load_model_pair("llama")

    def zero_prompt_end(activation, nodes):
        activation[:, nodes.ends_prompt | (nodes.position == 2)] = 0

    def zero_rows(module, inputs, output):
        output[:, [2, {6: 4, 13: 9}[output.shape[1]]]] = 0

    with plain.model.layers[0].mlp.register_forward_hook(zero_rows):
        assert_same_patterns(model.with_hooks({"blocks.0.hook_mlp_out": zero_prompt_end}), plain, [1])
    assert_same_patterns(model, plain, [1, 2])


def test_patterns_that_exceed_the_memory_are_rejected(load_model_pair):
    with pytest.raises(hl.LensError, match="reduce_attention"):
        next(stream_attention(load_model_pair("llama")[0], [([1] * 1_000_000, [1])], [0], print))
