"""The engine against plain transformers, in float32."""

import hashlib
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny_models import EOS, FAMILIES, WINDOW

import hallucination_lens as hl
from hallucination_lens.engine.executor import Executor
from hallucination_lens.engine.logits import compute_top_k
from hallucination_lens.engine.scheduler import capture_states
from hallucination_lens.methods.random_streams import RandomStreams
from hallucination_lens.utils.hashing import compute_digest

PROMPTS = [
    "The capital of France is",
    "The capital of",
    "The capital of Peru, which lies on the coast, is",
    "Q",
]
EVERY_FAMILY = [*FAMILIES, "smol"]
GREEDY = hl.Sampling(samples=0, max_new_tokens=8, stop=())


@contextmanager
def override_settings(model, cache_budget=2**30, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "settings", replace(model.settings, **settings))
        patch.setattr("hallucination_lens.engine.executor.get_cache_budget", lambda device: cache_budget)
        yield


def run_plain(plain, tokens):
    output = plain(torch.tensor([tokens], device=plain.device), output_hidden_states=True)
    return output.logits[0].cpu(), torch.stack(output.hidden_states, dim=1)[0].cpu()


def check_answer(plain, prompt, answer, embedding=None):
    logits, hidden = run_plain(plain, [*prompt, *answer.token_ids])
    steps = logits[len(prompt) - 1 : -1]
    expected = steps.log_softmax(dim=-1)[range(len(steps)), list(answer.token_ids)]
    np.testing.assert_allclose(answer.log_probs, expected, atol=5e-4)
    assert answer.energy == pytest.approx(-steps.logsumexp(dim=-1).mean().item(), abs=5e-4)
    if embedding is not None:
        np.testing.assert_allclose(embedding, hidden[len(hidden) // 2, -1], atol=2e-3, rtol=1e-3)
    return steps


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_greedy_tokens_equal_those_of_transformers_generate(load_model_pair, family):
    model, plain = load_model_pair(family)
    for prompt, generation in zip(PROMPTS, hl.generate(model, PROMPTS, GREEDY), strict=True):
        inputs = torch.tensor([model.tokenizer.encode(prompt)], device=plain.device)
        expected = plain.generate(inputs, do_sample=False, max_new_tokens=8, eos_token_id=None)
        expected = expected[0, inputs.shape[1] :].tolist()
        length = len(generation.answer.token_ids)
        assert list(generation.answer.token_ids) == expected[:length]
        assert expected[length] in model.end_tokens if generation.answer.finished else length == 8


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_logits_and_hidden_states_equal_a_plain_forward_pass(load_model_pair, family):
    model, plain = load_model_pair(family)
    prompts = model.encode_all(PROMPTS)
    for index, states in capture_states(model, prompts, model.residual_names, whole_prompt=True):
        logits, hidden = run_plain(plain, prompts[index])
        torch.testing.assert_close(model.readout(states[:, -1]).cpu(), logits, atol=5e-4, rtol=1e-4)
        # transformers' last hidden state has passed the final norm.
        torch.testing.assert_close(states[:, :-1].transpose(0, 1), hidden[:-1], atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_samples_have_the_likelihoods_and_embeddings_of_a_plain_pass(load_model_pair, family):
    model, plain = load_model_pair(family)
    sampling = hl.Sampling(samples=3, temperature=2, max_new_tokens=5)
    for prompt, generation in zip(PROMPTS[:2], hl.generate(model, PROMPTS[:2], sampling), strict=True):
        for sample, embedding in zip(generation.samples, generation.embeddings, strict=True):
            check_answer(plain, model.encode(prompt), sample, embedding)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(
    prompts=st.lists(st.lists(st.integers(40, 42), min_size=1, max_size=8 * WINDOW), min_size=1, max_size=4),
    batch_size=st.sampled_from([3, 20, 512]),
    cache_budget=st.sampled_from([1, 2**30]),
)
def test_any_set_of_prompts_gives_what_each_gives_alone(
    load_model_pair, family, prompts, batch_size, cache_budget
):
    model, plain = load_model_pair(family)
    sampling = hl.Sampling(samples=2, temperature=3, max_new_tokens=4)
    first = prompts[0]
    continued = [*first, *hl.generate(model, [first], sampling)[0].answer.token_ids, 41]
    prompts = [*prompts, first, first[:1], first[: len(first) // 2 + 1], continued]
    with override_settings(model, cache_budget, batch_size=batch_size):
        generations = hl.generate(model, prompts, sampling)
    for prompt, generation in zip(prompts, generations, strict=True):
        assert check_answer(plain, prompt, generation.answer).argmax(dim=-1).tolist() == list(
            generation.answer.token_ids
        )
        check_answer(plain, prompt, generation.samples[-1], generation.embeddings[-1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tile_size", "fetch_bytes"), [(1, 2**20), (7, 2**20), (2, 4000)])
def test_uneven_tiles_equal_a_plain_pass(load_model_pair, family, tile_size, fetch_bytes):
    model, plain = load_model_pair(family)
    prompts = model.encode_all(PROMPTS)
    with override_settings(model, tile_sizes=(tile_size,), fetch_bytes=fetch_bytes):
        generations = hl.generate(model, prompts, hl.Sampling(samples=4, temperature=3, max_new_tokens=4))
    for prompt, generation in zip(prompts, generations, strict=True):
        check_answer(plain, prompt, generation.samples[-1], generation.embeddings[-1])


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, 5, 0.99), (2, 0, 0.6), (3, 20, 0.8), (1, 0, 1)]
)
def test_sample_frequencies_match_the_logits_processors(load_model_pair, temperature, top_k, top_p):
    model, plain = load_model_pair("llama")
    prompt, count = model.encode("The capital of"), 3000
    generation = hl.generate(
        model, [prompt], hl.Sampling(count, temperature, top_k, top_p, max_new_tokens=1)
    )[0]
    scores = transformers.TemperatureLogitsWarper(float(temperature))(None, run_plain(plain, prompt)[0][-1:])
    scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = count * transformers.TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(dim=-1).numpy()
    observed = np.bincount([sample.token_ids[0] for sample in generation.samples], minlength=len(expected))

    assert observed[expected == 0].sum() == 0
    assert generation.samples[0].top_log_prob == pytest.approx(np.log(expected.max() / count), abs=1e-4)
    cells = np.where(
        expected >= 5, np.arange(len(expected)), expected.argmax()
    )  # rare tokens join the top one
    observed, expected = (np.bincount(cells, weights)[np.unique(cells)] for weights in (observed, expected))
    assert len(observed) > 1
    assert chisquare(observed, expected).pvalue > 0.001


@pytest.mark.parametrize("seed", [0, 7, 2**32, 2**70 + 3])
def test_a_sample_inverts_the_cdf_at_numpys_uniform_for_its_seed_index_and_id(load_model_pair, seed):
    model, plain = load_model_pair("llama")
    prompt, sampling = [3, 4, 5], hl.Sampling(8, temperature=1, top_k=0, top_p=1, max_new_tokens=1, seed=seed)
    (generation,) = hl.generate(model, [prompt], sampling, ids=["a"])
    probabilities, tokens = run_plain(plain, prompt)[0][-1].double().softmax(dim=-1).sort(descending=True)
    item = int(hashlib.sha256(b'["a"]').hexdigest()[:16], 16)
    uniforms = [np.random.default_rng([seed, index, item]).random() for index in range(8)]
    expected = tokens[np.searchsorted(probabilities.cumsum(dim=0).numpy(), uniforms)].tolist()
    assert [sample.token_ids[0] for sample in generation.samples] == expected


@given(
    ids=st.lists(st.text(max_size=3), min_size=1, max_size=3),
    keys=st.lists(
        st.none() | st.tuples(st.integers(0, 2**100), st.integers(0, 5000)), min_size=1, max_size=5
    ),
)
def test_random_streams_equal_numpys_generators(ids, keys):
    item = int(compute_digest(ids[-1]), 16)
    expected = [np.random.default_rng([*key, item]).random(3) if key else np.zeros(3) for key in keys]
    np.testing.assert_array_equal(RandomStreams(ids, keys).draw_uniforms(len(ids) - 1, 3), expected)


def test_samples_depend_only_on_seed_prompt_and_index(load_model_pair):
    model, _ = load_model_pair("llama")
    sampling = hl.Sampling(samples=6, temperature=2, max_new_tokens=6)

    def tokens(generation):
        return [sample.token_ids for sample in generation.samples]

    alone = tokens(hl.generate(model, PROMPTS[:1], sampling)[0])
    settings = [replace(sampling, samples=3), sampling, replace(sampling, seed=1)]
    fewer, together, reseeded = hl.generate(model, [*PROMPTS[::-1], PROMPTS[0]], settings)
    assert len(set(alone)) > 1
    assert tokens(together[3]) == alone
    assert tokens(fewer[3]) == alone[:3]
    assert tokens(reseeded[3]) != alone
    assert tokens(together[4]) != alone, "a repeated prompt gets fresh samples"


def test_each_distinct_node_runs_once_and_finished_prompts_are_freed(load_model_pair, monkeypatch):
    model, _ = load_model_pair("llama")
    runs, sizes, step = [], [], Executor.run_batch
    monkeypatch.setattr(Executor, "run_batch", lambda self: (sizes.append(self.tree.size), step(self)))
    prompts = [[*range(30), 50 + index, 60] for index in range(200)]
    counter = {"blocks.0.hook_in": lambda activation, nodes: runs.append(activation.shape[1])}
    with override_settings(model, batch_size=16):
        generation = hl.generate(model, prompts, replace(GREEDY, max_new_tokens=3), hooks=counter)
    # Nothing is read at the last token of an answer that is cut off, so that one never runs.
    needed = sum(
        len(generation.answer.token_ids) - (not generation.answer.finished) for generation in generation
    )
    assert sum(runs) == 30 + 2 * 200 + needed
    assert max(runs) == 16
    assert max(sizes) < 120


def generate_from_script(model, monkeypatch, script, stop=("\n",)):
    """Make the model say `script`, a list of texts or token ids, whatever the prompt."""
    tokens = iter([model.encode(piece)[0] if isinstance(piece, str) else piece for piece in script])

    def readout(states, clip, linears):
        return 50 * torch.eye(model.config.vocab_size, device=model.device)[[next(tokens)]]

    monkeypatch.setattr(model, "readout", readout)
    return hl.generate(model, ["A:"], hl.Sampling(samples=0, max_new_tokens=5, stop=stop))[0].answer


@pytest.mark.parametrize(
    ("script", "text", "length", "finished"),
    [
        ("3.1\nx", "3.1", 3, True),
        ("\n a\n", "a", 3, True),
        (["a", EOS], "a", 1, True),
        ([EOS, "a", EOS], "a", 2, True),
        ("a, b.", "a, b.", 5, False),
    ],
)
def test_an_answer_stops_at_a_line_end_once_it_is_visible(
    load_model_pair, monkeypatch, script, text, length, finished
):
    answer = generate_from_script(load_model_pair("llama")[0], monkeypatch, script)
    assert (answer.text, len(answer.token_ids), answer.finished) == (text, length, finished)
    assert len(answer.log_probs) == length


@pytest.mark.parametrize(
    ("script", "stop", "text"),
    [("aQbQ:", "Q:", "aQb"), ("Q:aQ:", "Q:", "Q:a"), (["a", EOS + 1], "<bos>", "a")],
)
def test_a_stop_can_span_tokens_or_name_a_special_one(load_model_pair, monkeypatch, script, stop, text):
    answer = generate_from_script(load_model_pair("llama")[0], monkeypatch, script, (stop,))
    assert (answer.text, len(answer.token_ids), len(answer.log_probs)) == (text, len(text), len(text))
    assert answer.finished


@pytest.mark.slow
def test_after_a_stop_that_spans_tokens_the_embedding_is_the_last_kept_tokens(load_model_pair):
    model, plain = load_model_pair("smol")
    prompt, sampling = model.encode("a b c d e"), hl.Sampling(samples=2, top_k=1, stop=(" g h",))
    generation = hl.generate(model, [prompt], sampling, embedding=hl.Embedding(layer=3))[0]
    assert generation.samples[0].text == "f"
    _, hidden = run_plain(plain, [*prompt, *generation.samples[0].token_ids])
    np.testing.assert_allclose(generation.embeddings[0], hidden[3, -1], atol=1e-3)


@pytest.mark.parametrize(("size", "k"), [(50257, 1), (50257, 50), (49152, 5), (300, 5)])
def test_the_largest_logits_equal_topk(size, k):
    logits = torch.randn(4, size, generator=torch.Generator().manual_seed(0))
    logits[0, -1] = logits[1, 0] = 9
    logits[2, 5 : 5 + k] += 20
    assert all(map(torch.equal, compute_top_k(logits, k), logits.topk(k), strict=True))


@pytest.mark.parametrize("max_new_tokens", [1, 4])
def test_mean_pooling_at_another_layer_equals_a_plain_pass(load_model_pair, max_new_tokens):
    model, plain = load_model_pair("llama")
    prompt, sampling = model.encode(PROMPTS[0]), hl.Sampling(samples=2, max_new_tokens=max_new_tokens)
    generation = hl.generate(model, [prompt], sampling, embedding=hl.Embedding(layer=1, pooling="mean"))[0]
    _, hidden = run_plain(plain, [*prompt, *generation.samples[0].token_ids])
    np.testing.assert_allclose(generation.embeddings[0], hidden[1, len(prompt) :].mean(dim=0), atol=1e-4)


def test_hook_receives_prompt_end_flags(load_model_pair):
    model, _ = load_model_pair("llama")

    def edit_nodes(activation, nodes):
        activation[:, nodes.ends_prompt | (nodes.position == 1)] = 0

    def edit_batch(activation, hook):
        activation[:, [1, -1]] = 0

    name, prompts = "blocks.1.hook_mlp_out", model.encode_all(PROMPTS[:3])  # one is a prefix of the others
    curves = hl.lens_curves(model, prompts, [7] * 3, hooks={name: edit_nodes})
    for prompt, generation in zip(prompts, curves.log_probability[:, -1], strict=True):
        logits = model.bridge.run_with_hooks(torch.tensor([prompt]), fwd_hooks=[(name, edit_batch)])
        assert generation == pytest.approx(logits[0, -1].log_softmax(dim=-1)[7].item(), abs=1e-4)
    assert not np.allclose(curves.log_probability, hl.lens_curves(model, prompts, [7] * 3).log_probability)


@pytest.mark.parametrize("name", ["blocks.9.hook_in", "ln_final.hook_out", "blocks.0.attn.hook_pattern"])
def test_a_hook_that_could_not_work_is_refused(load_model_pair, name):
    with pytest.raises(hl.LensError, match=name):
        hl.generate(load_model_pair("llama")[0], PROMPTS, hooks={name: lambda activation, nodes: None})


@pytest.mark.slow
def test_hooks_left_on_the_bridge_are_refused(load_model_pair):
    model, _ = load_model_pair("opt")
    attached = model.bridge.hooks(fwd_hooks=[("blocks.0.hook_out", lambda activation, hook: None)])
    with attached, pytest.raises(hl.LensError, match="plain batches"):
        hl.generate(model, PROMPTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bridge_is_restored_after_a_failing_hook(load_model_pair, family):
    model, plain = load_model_pair(family)
    with pytest.raises(ZeroDivisionError):
        hl.generate(model, PROMPTS, hooks={"blocks.1.hook_in": lambda activation, nodes: 1 / 0})
    tokens = model.encode(PROMPTS[0])
    logits, cache = model.bridge.run_with_cache(torch.tensor([tokens]))
    torch.testing.assert_close(logits[0].cpu(), run_plain(plain, tokens)[0], atol=5e-4, rtol=1e-4)
    assert cache["blocks.0.attn.hook_pattern"].shape[-1] == len(tokens)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["ok", ""], "Prompt 1 is empty"),
        (["x" * 1010], "reads at most 1024"),
        ("one", "list"),
        ([[999]], "vocabulary"),
    ],
)
def test_a_prompt_that_cannot_run_whole_is_refused(load_model_pair, prompts, message):
    with pytest.raises(hl.LensError, match=message):
        hl.generate(load_model_pair("llama")[0], prompts)


@pytest.mark.parametrize("setting", [{"temperature": 0}, {"top_p": 0}, {"top_k": -1}, {"stop": "\n"}])
def test_impossible_settings_are_refused(setting):
    with pytest.raises(hl.LensError, match=next(iter(setting))):
        hl.Sampling(**setting)


def test_no_prompts_give_no_results(load_model_pair):
    model, _ = load_model_pair("llama")
    assert hl.generate(model, []) == []
    assert hl.lens_curves(model, [], []).probability.shape == (0, model.layers + 1)


def test_threads_that_share_a_model_get_the_serial_answers(load_model_pair):
    model, _ = load_model_pair("llama")
    sampling = hl.Sampling(samples=2, max_new_tokens=8)

    def generate_tokens(prompt):
        (generation,) = hl.generate(model, [prompt], sampling)
        return [answer.token_ids for answer in (generation.answer, *generation.samples)]

    expected = list(map(generate_tokens, PROMPTS))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate_tokens, PROMPTS * 10)) == expected * 10
    assert "blocks.0.attn.hook_pattern" in model.bridge.run_with_cache("Hi")[1]


@pytest.mark.slow
def test_next_call_repairs_the_model_after_an_interrupt_at_any_patching_step(load_model_pair):
    model, _ = load_model_pair("llama")
    expected = hl.lens_curves(model, ["Hi"], [65]).log_probability
    modules = list(model.network.modules())

    def interrupt_after(line_count):
        """Raise after `line_count` lines of patching or hook code, and return whether that happened."""
        remaining = iter(range(line_count))

        def trace(frame, event, argument):
            if not frame.f_code.co_filename.endswith(("patches.py", "hook_points.py")):
                return None
            # Python delivers no signal between the end of a `with` body and its `__exit__`.
            if event == "line" and frame.f_code.co_name != "run_patched" and next(remaining, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            hl.lens_curves(model, ["Hi"], [65])
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    line_count = 0
    while interrupt_after(line_count):
        np.testing.assert_array_equal(hl.lens_curves(model, ["Hi"], [65]).log_probability, expected)
        assert list(model.network.modules()) == modules
        assert not any(point._forward_hooks for point in model.hook_points.values())
        line_count += 23
    assert line_count > 500


def test_hook_that_calls_its_own_model_is_refused(load_model_pair):
    model, _ = load_model_pair("llama")
    with pytest.raises(hl.LensError, match="cannot run the model that called it"):
        hl.generate(model, ["a"], hooks={"blocks.0.hook_in": lambda *_: hl.generate(model, ["b"])})


def limit_batch(max_node_count):
    def raise_if_too_large(activation, nodes):
        if activation.shape[1] > max_node_count:
            raise torch.OutOfMemoryError

    return {"blocks.1.hook_in": raise_if_too_large}


def test_out_of_memory_shrinks_the_batch_and_keeps_the_results(load_model_pair):
    model, _ = load_model_pair("llama")
    sampling, limited = (
        hl.Sampling(samples=3, temperature=2, max_new_tokens=5),
        model.with_hooks(limit_batch(5)),
    )
    expected, actual = (
        [g.samples[-1].token_ids for g in hl.generate(m, PROMPTS, sampling)] for m in (model, limited)
    )
    assert actual == expected
    np.testing.assert_allclose(*(hl.ablation_effects(m, "Lima is", 7) for m in (model, limited)), atol=1e-5)
    with pytest.raises(hl.LensError, match="out of memory"):
        hl.generate(model, PROMPTS, hooks=limit_batch(0))


def test_packed_weights_give_the_same_result_and_never_outlive_an_edit(get_tiny_model_directory, monkeypatch):
    model, sampling = (
        hl.load_model(get_tiny_model_directory("llama")),
        hl.Sampling(3, 3, max_new_tokens=40, stop=()),
    )
    plain = transformers.AutoModelForCausalLM.from_pretrained(get_tiny_model_directory("llama")).to(
        model.device
    )
    for _ in range(2):
        with torch.no_grad():
            for sample in hl.generate(model, ["ab"], sampling)[0].samples:
                check_answer(plain, model.encode("ab"), sample)
        model.bridge.blocks[0].mlp.original_component.up_proj.weight.data *= 2
        plain.model.layers[0].mlp.up_proj.weight.data *= 2
