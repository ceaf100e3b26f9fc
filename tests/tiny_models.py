"""Tiny random models of every supported family, with a byte-level tokenizer."""

import tokenizers
import torch
import transformers

VOCABULARY = 258
EOS = 256
WINDOW = 5

_SIZES = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, max_position_embeddings=1024)
_GATED = dict(_SIZES, intermediate_size=48, num_key_value_heads=2)
FAMILIES = {
    "llama": ("llama", _GATED),
    "neox-parallel": ("gpt_neox", dict(_SIZES, intermediate_size=48, use_parallel_residual=True)),
    "neox-serial": ("gpt_neox", dict(_SIZES, intermediate_size=48, use_parallel_residual=False)),
    "gpt2": ("gpt2", dict(n_embd=32, n_layer=3, n_head=4)),
    "opt": ("opt", dict(_SIZES, ffn_dim=48, word_embed_proj_dim=32)),
    "qwen2": ("qwen2", dict(_GATED, use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)),
    "qwen3": ("qwen3", dict(_GATED, head_dim=16)),
    "mistral": ("mistral", dict(_GATED, sliding_window=WINDOW)),
    "gemma2": (
        "gemma2",
        dict(
            _GATED, head_dim=8, sliding_window=WINDOW, attn_logit_softcapping=0.5, final_logit_softcapping=5.0
        ),
    ),
    "falcon": ("falcon", _SIZES),
    "falcon-new": ("falcon", dict(_SIZES, new_decoder_architecture=True, num_kv_heads=2)),
    "smollm3": ("smollm3", dict(_GATED, no_rope_layer_interval=2)),
    "granite": (
        "granite",
        dict(
            _GATED,
            residual_multiplier=0.5,
            embedding_multiplier=3.0,
            attention_multiplier=0.2,
            logits_scaling=2.0,
        ),
    ),
    "ministral3": ("ministral3", dict(_GATED, head_dim=8)),
}
UNSUPPORTED = {
    "bloom": ("bloom", dict(hidden_size=32, n_layer=2, n_head=4)),
    "falcon-alibi": ("falcon", dict(_SIZES, alibi=True)),
    "opt-post-norm": ("opt", dict(_SIZES, ffn_dim=48, word_embed_proj_dim=32, do_layer_norm_before=False)),
    "gpt-neo": (
        "gpt_neo",
        dict(hidden_size=32, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]]),
    ),
    "bert": ("bert", dict(_SIZES, intermediate_size=48)),
    "ministral": ("ministral", dict(_GATED, head_dim=8, sliding_window=WINDOW)),
    "qwen3_5": ("qwen3_5_text", dict(_GATED, head_dim=8, num_hidden_layers=4, linear_num_value_heads=16)),
    "lfm2": ("lfm2", dict(_GATED, full_attn_idxs=[1], block_multiple_of=8)),
    "jamba": ("jamba", dict(_GATED, num_experts=2, attn_layer_period=2, attn_layer_offset=1)),
    "mamba": ("mamba", dict(hidden_size=32, num_hidden_layers=2, state_size=4)),
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<bos>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", bos_token="<bos>")


def save_tiny_model(family, directory):
    model_type, sizes = (FAMILIES | UNSUPPORTED)[family]
    tokens = dict(vocab_size=VOCABULARY, eos_token_id=EOS, bos_token_id=EOS + 1, pad_token_id=EOS)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes, **tokens)
    )
    # Large weights make every part matter, and norm weights that are not 1 expose a skipped or doubled norm.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.25)
    model.save_pretrained(directory)
    byte_tokenizer().save_pretrained(directory)
    return directory
