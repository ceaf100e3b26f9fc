"""Networks in memory and PEFT adapters, against plain transformers and plain PEFT."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import FAMILIES, VOCABULARY, byte_tokenizer

import hallucination_lens as hl
from hallucination_lens.engine.fingerprint import compute_tensor_digest
from hallucination_lens.engine.hub import find_revision

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT, RESPONSE = list(range(40, 52)), [60, 61, 62]
BATCH = torch.tensor([PROMPT + RESPONSE])


@pytest.fixture
def load_network(get_tiny_model_directory):
    def load(family="llama", **options):
        return transformers.AutoModelForCausalLM.from_pretrained(get_tiny_model_directory(family), **options)

    return load


def add_adapter(network, **options):
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False, "r": 2} | options
    adapted = peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter) * parameter.requires_grad)
    return adapted


def assert_same_outputs(model, network):
    """Compare the engine, the readout of a part of the vocabulary, and the bridge with `network`."""
    (generation,) = hl.generate(model, [PROMPT], hl.Sampling(samples=0), responses=[RESPONSE])
    with torch.no_grad():
        bridge_logits, state = model.bridge(BATCH), torch.randn(1, 32)
        torch.testing.assert_close(
            model.readout(state, tokens=torch.tensor(RESPONSE)), model.readout(state)[:, RESPONSE]
        )
        expected = network.eval()(input_ids=BATCH).logits.log_softmax(-1)
    expected_log_probs = expected[0, range(len(PROMPT) - 1, BATCH.shape[1] - 1), RESPONSE]
    np.testing.assert_allclose(generation.answer.log_probs, expected_log_probs, atol=2e-3)
    torch.testing.assert_close(bridge_logits.log_softmax(-1), expected, atol=2e-3, rtol=0)


def describe_network(network):
    modules = [
        (name, type(module), module.training, sorted(vars(module)), len(module._forward_hooks))
        for name, module in network.named_modules()
    ]
    gradients = [(parameter.requires_grad, parameter.grad) for parameter in network.parameters()]
    config = copy.deepcopy(vars(network.config))
    return modules, list(network.state_dict()), gradients, config, network.config._attn_implementation


def run_training_step(network):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    network.train()(input_ids=BATCH, labels=BATCH).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("family", FAMILIES)
def test_network_is_unchanged_and_trains_as_if_never_loaded(load_network, family, tmp_path):
    network, control = load_network(family).train(), load_network(family).train()
    description = describe_network(network)
    torch.manual_seed(0)
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    hl.generate(model, [PROMPT], hl.Sampling(samples=2, max_new_tokens=2))
    hl.train_tuned_lens(model, ["some training text"], steps=1)
    assert describe_network(network) == description
    run_training_step(network)
    torch.manual_seed(0)
    run_training_step(control)
    network.save_pretrained(tmp_path / "loaded")
    control.save_pretrained(tmp_path / "control")
    for file in (tmp_path / "control").iterdir():
        assert (tmp_path / "loaded" / file.name).read_bytes() == file.read_bytes()
    control.set_attn_implementation("eager")  # sdpa ignores Gemma's soft cap
    assert_same_outputs(model, control)


@pytest.mark.parametrize("family", ["llama", "gpt2", "neox-parallel", "falcon"])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_model_and_revision_follow_edits(load_network, family, has_adapter):
    network = add_adapter(load_network(family)) if has_adapter else load_network(family)
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    revisions = [model.revision]
    for edit in (lambda p: p.data.mul_(1.1), lambda p: setattr(p, "data", p.data.flip(0))):
        for name, parameter in network.named_parameters():
            if "attn" in name or "attention" in name:
                edit(parameter)
        assert_same_outputs(model, network)
        revisions.append(model.revision)
    assert len(set(revisions)) == 3


def test_weights_are_shared(load_network):
    network = add_adapter(load_network())
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    assert {p.data_ptr() for p in model.bridge.parameters()} == {p.data_ptr() for p in network.parameters()}
    assert model.bridge is model.bridge


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
        {"target_modules": ["lm_head", "embed_tokens", "q_proj"]},
        {"trainable_token_indices": [41, 60]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_adapter_variants_equal_peft(load_network, options, is_tied, tmp_path):
    base = load_network()
    if is_tied:
        base.config.tie_word_embeddings, base.lm_head.weight = True, base.model.embed_tokens.weight
    network = add_adapter(base, **options)
    weights = copy.deepcopy(network.state_dict())
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    assert_same_outputs(model, network)
    with network.disable_adapter():
        assert_same_outputs(model, network)
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_model_and_revision_follow_the_active_adapter(load_network, family):
    network = add_adapter(load_network(family))
    network.add_adapter("other", copy.deepcopy(network.peft_config["default"]))
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    revisions = [model.revision]
    with network.disable_adapter():
        assert_same_outputs(model, load_network(family))
        revisions.append(model.revision)
    assert model.revision == revisions[0]
    with peft.helpers.rescale_adapter_scale(network, 0.5):
        assert_same_outputs(model, network)
        revisions.append(model.revision)
    for change in (lambda: network.set_adapter("other"), network.merge_adapter):
        change()
        assert_same_outputs(model, network)
        revisions.append(model.revision)
    assert len(set(revisions)) == 5
    weights = copy.deepcopy(network.state_dict())
    with network.disable_adapter():
        assert_same_outputs(model, load_network(family))
    torch.testing.assert_close(network.state_dict(), weights, atol=0, rtol=0)


def test_model_follows_an_adapter_that_is_added_and_unloaded_later(load_network):
    base = load_network("gpt2")
    base_model = hl.load_model(base, tokenizer=byte_tokenizer())
    network = add_adapter(base)
    model = hl.load_model(network, tokenizer=byte_tokenizer())
    assert_same_outputs(base_model, network)
    merged = network.merge_and_unload()
    assert_same_outputs(base_model, merged)
    assert_same_outputs(model, merged)


def test_revision_covers_the_tokenizer_but_not_training_settings(load_network, tmp_path):
    network, tokenizer = load_network(), byte_tokenizer()
    model = hl.load_model(network, tokenizer=tokenizer)
    lens = hl.train_tuned_lens(model, ["some training text"], steps=1)
    network.train().activation_checkpointing_enable()
    network.config.use_cache, tokenizer.pad_token = False, "<eos>"
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=5)
    network(BATCH, output_hidden_states=True)
    network.save_pretrained(tmp_path)
    hl.lens_curves(model, [PROMPT], [60], lens=lens)
    assert model.revision == hl.load_model(load_network(), tokenizer=byte_tokenizer()).revision
    tokenizer.eos_token = "<bos>"
    assert tokenizer.bos_token_id in model.end_tokens
    with pytest.raises(hl.LensError, match="This lens was trained on"):
        hl.lens_curves(model, [PROMPT], [60], lens=lens)


def test_model_follows_a_resized_vocabulary_and_a_new_dtype(load_network):
    network, tokenizer = load_network(), byte_tokenizer()
    model = hl.load_model(network, tokenizer=tokenizer).with_hooks({})
    tokenizer.add_tokens(["Lima"])
    network.resize_token_embeddings(len(tokenizer), mean_resizing=False).to(torch.bfloat16)
    network.to(torch.bfloat16)
    assert model.encode_all(["Lima"]) == [[VOCABULARY]]
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_digest_detects_small_edits(dtype):
    original = torch.randn(1030, 1024, generator=torch.Generator().manual_seed(0)).to(dtype)
    negated, nudged = original.clone(), original.clone()
    negated[:, 1] *= -1
    nudged[-1, -1] = nudged[-1, -1].nextafter(torch.tensor(9, dtype=dtype))
    tensors = [original, negated, nudged, original.flip(0), original.T]
    assert len({compute_tensor_digest([tensor]) for tensor in tensors}) == len(tensors)
    assert compute_tensor_digest([original.T.contiguous().T]) == compute_tensor_digest([original])


def test_invalid_networks_and_arguments_are_rejected(load_network):
    network, hooked, tokenizer = load_network(), load_network(), byte_tokenizer()
    hooked.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for message, (target, options) in {
        "needs tokenizer=": (network, {"tokenizer": None}),
        "do not apply": (network, {"dtype": "float16"}),
        "loads with its own": ("gpt2", {}),
        "got a Linear": (torch.nn.Linear(1, 1), {}),
        "a LlamaForCausalLM is needed": (network.model, {}),
        "torch.float64": (load_network().double(), {}),
        "'model.norm' has a forward hook": (hooked, {}),
        "meta device": (load_network().to("meta"), {}),
        "virtual tokens": (peft.get_peft_model(load_network(), prompt_tuning), {}),
    }.items():
        with pytest.raises(hl.LensError, match=message):
            hl.load_model(target, **{"tokenizer": tokenizer} | options)


@pytest.fixture
def save_adapter(get_tiny_model_directory, tmp_path):
    def save(family="llama", token_count=VOCABULARY):
        base_directory = shutil.copytree(get_tiny_model_directory(family), tmp_path / "base")
        base = transformers.AutoModelForCausalLM.from_pretrained(base_directory)
        base.resize_token_embeddings(token_count, mean_resizing=False)
        network = add_adapter(base)
        network.save_pretrained(tmp_path / "adapter")
        return network, tmp_path / "adapter"

    return save


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("token_count", [VOCABULARY, VOCABULARY + 6])
def test_adapter_directory_equals_peft(save_adapter, family, token_count):
    network, directory = save_adapter(family, token_count)
    assert_same_outputs(hl.load_model(directory), network)


def test_adapter_revision_covers_its_base(save_adapter):
    _, directory = save_adapter()
    revision, path = find_revision(str(directory)), directory.parent / "base" / "model.safetensors"
    save_file({key: 2 * value for key, value in load_file(path).items()}, path)
    assert find_revision(str(directory)) != revision


def test_incomplete_adapter_is_rejected(save_adapter):
    _, directory = save_adapter()
    path = directory / "adapter_model.safetensors"
    save_file(dict(list(load_file(path).items())[1:]), path)
    with pytest.raises(hl.LensError, match="missing adapter keys"):
        hl.load_model(directory)
    path.unlink()
    with pytest.raises(hl.LensError, match="Cannot load the adapter"):
        hl.load_model(directory)
    (directory / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/absent/base"}))
    with pytest.raises(hl.LensError, match="needs the base_model_name_or_path"):
        hl.load_model(directory)
