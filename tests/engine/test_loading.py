"""Loading models, and the check that refuses those on which the engine would be wrong."""

import gc
import json
import re
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from tiny_models import EOS, FAMILIES, UNSUPPORTED, byte_tokenizer, save_tiny_model

import hallucination_lens as hl
from hallucination_lens.detectors import semantic
from hallucination_lens.engine import cpu_linear
from hallucination_lens.engine.device import find_device
from hallucination_lens.engine.loading import find_dtype
from hallucination_lens.engine.validation import build_validation_batch, validate_model


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bloom", "does not run on the prefix tree"),
        ("falcon-alibi", "does not run on the prefix tree"),
        ("opt-post-norm", "is not supported"),
        ("gpt-neo", "differ from those of a plain forward pass"),
        ("bert", "causal language model is needed"),
        ("ministral", "TransformerLens has no adapter for MinistralForCausalLM.$"),
        ("qwen3_5", "its linear_attention layers cannot run on the prefix tree.$"),
        ("lfm2", "its conv layers cannot run on the prefix tree.$"),
        ("jamba", "layers cannot run on the prefix tree.$"),
        ("mamba", "layers cannot run on the prefix tree.$"),
    ],
)
def test_an_unsuitable_model_is_refused_with_the_reason(get_tiny_model_directory, family, reason):
    with pytest.raises(hl.LensError, match=reason):
        hl.load_model(get_tiny_model_directory(family))


def test_a_module_hook_that_includes_the_residual_is_refused(load_model_pair, monkeypatch):
    model, plain = load_model_pair("llama")
    batch = build_validation_batch(model.tokenizer, model.device)
    monkeypatch.setitem(model.hook_points, "blocks.1.hook_mlp_out", model.hook_points["blocks.1.hook_out"])
    with pytest.raises(hl.LensError, match="do not add up"):
        validate_model(model, batch, plain(batch).logits)


@pytest.mark.slow
def test_no_bos_is_added_where_the_tokenizer_has_none(load_model_pair):
    model, _ = load_model_pair("smol")
    chat = model.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_dict=False)
    assert model.decode(model.encode("The capital")[:1]) == "The"
    assert model.tokenizer.bos_token_id not in model.encode("The capital")
    assert model.encode(model.tokenizer.decode(chat)) == chat


def test_a_bos_is_added_once_where_the_tokenizer_has_one(tmp_path):
    tokenizer = byte_tokenizer()
    template = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", EOS + 1)])
    tokenizer.backend_tokenizer.post_processor = template
    tokenizer.save_pretrained(save_tiny_model("llama", tmp_path))
    model = hl.load_model(tmp_path)
    assert model.encode("a") == model.encode("<bos>a") == [EOS + 1, tokenizer.convert_tokens_to_ids("a")]
    assert (
        model.bridge.to_tokens("a").tolist()
        == model.bridge.to_tokens("<bos>a").tolist()
        == [model.encode("a")]
    )


def test_auto_never_lowers_the_precision_of_saved_weights(get_tiny_model_directory):
    assert hl.load_model(get_tiny_model_directory("gpt2")).dtype == torch.float32
    assert hl.load_model(get_tiny_model_directory("gpt2"), dtype="bfloat16").dtype == torch.bfloat16


def test_loading_again_frees_the_models_that_were_dropped(get_tiny_model_directory):
    weights = []
    gc.disable()  # a notebook may wait long for a full collection
    try:
        for _ in range(3):
            model = hl.load_model(get_tiny_model_directory("llama"))
            weights.append(weakref.ref(next(model.network.parameters())))
        assert weights[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("options", "message"), [({"dtype": "half"}, "dtype"), ({"device": "gpu"}, "device")]
)
def test_a_misspelt_option_is_named(get_tiny_model_directory, options, message):
    with pytest.raises(hl.LensError, match=message):
        hl.load_model(get_tiny_model_directory("llama"), **options)


def test_a_missing_directory_is_named(tmp_path):
    with pytest.raises(hl.LensError, match="no directory and no hub model"):
        hl.load_model(tmp_path / "absent")


@pytest.mark.slow
def test_without_the_hub_the_message_names_make_html(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    code = "from hallucination_lens.engine.hub import find_revision; find_revision('openai-community/gpt2')"
    assert "make html" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_a_device_map_gives_the_same_answers(load_model_pair, get_tiny_model_directory):
    spread, prompts = (
        hl.load_model(get_tiny_model_directory("llama"), "float32", device_map="auto"),
        ["One two", "One"],
    )
    ours, expected = (hl.generate(model, prompts) for model in (spread, load_model_pair("llama")[0]))
    assert [generation.answer.token_ids for generation in ours] == [
        generation.answer.token_ids for generation in expected
    ]


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def refuse(*arguments, **options):
        raise GatedRepoError("403", response=Mock())

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(hl.LensError, match="it is gated"):
        hl.load_model("someone/gated")


@pytest.mark.slow
@pytest.mark.parametrize(
    "load",
    [
        hl.load_model,
        find_dtype,
        lambda name: semantic.embed_tokens(["a"], name, None, 1, device="cpu"),
        lambda name: semantic.embed_sentences(["a"], name, None, device="cpu"),
    ],
)
def test_code_that_comes_with_a_model_is_neither_run_nor_offered(tmp_path, monkeypatch, load):
    config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", prompt := Mock(return_value="y"))
    with pytest.raises(hl.LensError, match="custom code"):
        load(str(tmp_path))
    assert not prompt.called
    assert not (tmp_path / "ran").exists()


def test_multimodal_checkpoint_is_refused_without_starting_a_process(tmp_path, monkeypatch):
    transformers.AutoConfig.for_model("gemma3").save_pretrained(tmp_path)
    monkeypatch.setattr(subprocess, "Popen", lambda command, **_: pytest.fail(f"Loading ran {command}."))
    with pytest.raises(hl.LensError, match="multimodal"):
        hl.load_model(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [None, torch.zeros(2, 2)], ids=["missing", "misshapen"])
@pytest.mark.parametrize(
    "load", [hl.load_model, lambda name: semantic.embed_sentences(["a"], name, None, device="cpu")]
)
def test_incomplete_checkpoint_is_refused_with_the_weight_name(tmp_path, replacement, load):
    path, key = save_tiny_model("llama", tmp_path) / "model.safetensors", "layers.1.mlp.down_proj.weight"
    weights = safetensors.torch.load(path.read_bytes()) | {f"model.{key}": replacement}
    safetensors.torch.save_file({name: value for name, value in weights.items() if value is not None}, path)
    with pytest.raises(hl.LensError, match=f"weights: .*{key}"):
        load(str(tmp_path))


def test_truncated_weights_file_is_refused(tmp_path):
    path = save_tiny_model("llama", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(hl.LensError, match="corrupt"):
        hl.load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"sliding_window": 16}),
        ("llama", {"sliding_window": 16, "layer_types": ["sliding_attention"] * 3}),
        ("llama", {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 5.0, "n_positions": 8}),
        ("gpt2", {"sliding_window": 16}),
        ("falcon", {"sliding_window": 16}),
        ("smollm3", {"sliding_window": 16}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": False, "layer_types": None}),
        ("mistral", {"sliding_window": 16}),  # this one applies, and is longer than the validation prompt
        ("gemma2", {"sliding_window": 16}),
    ],
)
def test_config_keys_have_the_effect_that_they_have_in_transformers(tmp_path, family, keys):
    path = save_tiny_model(family, tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    model, text = hl.load_model(tmp_path), "The quick brown fox jumps over the lazy dog again"
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    logits = plain(torch.tensor([model.encode(text)]), use_cache=False).logits[0, -1]
    expected = pytest.approx(logits.log_softmax(dim=-1)[65].item(), abs=1e-3)
    assert hl.lens_curves(model, [text], [65]).log_probability[0, -1] == expected
    assert model.bridge(text)[0, -1].log_softmax(dim=-1)[65].item() == expected


@pytest.mark.parametrize("family", ["gpt2", "smol"])
def test_bridge_tokenizes_text_like_the_library(load_model_pair, family):
    model, _ = load_model_pair(family)
    text = "The capital of France is"
    assert model.bridge.to_tokens(text).tolist() == [model.tokenizer.encode(text)]
    assert model.bridge.to_tokens(text, prepend_bos=True)[0, 0] == model.tokenizer.bos_token_id
    assert model.bridge([text, "A"]).shape[:2] == (2, len(model.encode(text)))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "auto"])
@pytest.mark.parametrize("kind", ["SentenceTransformer", "AutoModel"])
def test_auxiliary_model_loads_on_the_given_device(get_tiny_model_directory, kind, device):
    loaded = semantic._load_auxiliary_model(kind, str(get_tiny_model_directory("bert")), None, device)
    assert (loaded[1] if kind == "AutoModel" else loaded).device.type == find_device(device)
    with pytest.raises(hl.LensError, match="no device 'cuda:99'"):
        semantic._load_auxiliary_model(kind, str(get_tiny_model_directory("bert")), None, "cuda:99")


def test_guide_lists_the_tested_families():
    guide = (Path(__file__).parents[2] / "book/library.md").read_text(encoding="utf-8")
    for heading, families in {"Equal to": FAMILIES, "Refused": UNSUPPORTED}.items():
        (row,) = (line for line in guide.splitlines() if line.startswith(f"| {heading}"))
        assert set(re.findall(r"`(\w+)`", row)) == {model_type for model_type, _ in families.values()}


@pytest.mark.parametrize("is_inference", [False, True])
def test_emulated_half_precision_linears_equal_the_rounded_exact_product(monkeypatch, is_inference):
    monkeypatch.setattr(cpu_linear, "_has_native_kernel", lambda dtype: False)
    monkeypatch.setattr(cpu_linear, "UPCAST_BLOCK_SIZE", 7 * 16)
    torch.manual_seed(0)
    linear, inputs = torch.nn.Linear(16, 30, dtype=torch.bfloat16), torch.randn(2, 5, 16).bfloat16()
    cpu_linear.upcast_emulated_linears(linear)
    assert "forward" in vars(linear)
    expected = inputs.double() @ linear.weight.double().T + linear.bias.double()
    with torch.inference_mode(is_inference):
        outputs = linear(inputs)
    torch.testing.assert_close(outputs, expected.bfloat16(), rtol=2**-7, atol=1e-6)
    assert outputs.requires_grad != is_inference
