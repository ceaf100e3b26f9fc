"""Loading a model with plain transformers, and wrapping it in TransformerLens."""

import gc
import inspect
import os
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers
from safetensors import SafetensorError
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
from transformer_lens.model_bridge.sources import build_bridge_from_module

from ..errors import LensError
from ..utils.files import expand_path
from .cpu_linear import upcast_emulated_linears
from .device import find_device, select_dtype
from .fingerprint import compute_content_digest
from .hub import find_base_model, find_revision, find_tokenizer_source, translate_hub_errors
from .model import Model
from .shared_model import SharedModel, find_transformer
from .validation import build_validation_batch, compute_reference_logits, validate_model
lazy from .adapters import check_adapters, load_adapter, unmerge_disabled_layers, unwrap_adapter_layers

DTYPES = ("float32", "bfloat16", "float16")
SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_wrapped_networks: WeakSet[torch.nn.Module] = WeakSet()


def load_pretrained(loader: Any, name: str, revision: str | None, **options: Any) -> Any:
    """Call `loader.from_pretrained`. Code that comes with the model is neither run nor offered."""
    transformers.logging.disable_progress_bar()
    with translate_hub_errors(name):
        return loader.from_pretrained(name, revision=revision, trust_remote_code=False, **options)


def load_network(loader: Any, name: str, revision: str, **options: Any) -> Any:
    """Load a network's weights. Raise `LensError` where transformers would initialise some at random."""
    try:
        network, report = load_pretrained(
            loader, name, revision, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except SafetensorError as error:
        raise LensError(f"Cannot load the model {name}: its weights file is corrupt ({error}).") from error
    # An encoder's pooler is not used, and many checkpoints omit it.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith("pooler."))
    for problem, keys in {
        "missing": missing,
        "misshapen": sorted(key for key, *_ in report["mismatched_keys"]),
    }.items():
        if keys:
            names = ", ".join(keys[:5]) + (f" and {len(keys) - 5} more" if keys[5:] else "")
            raise LensError(f"Cannot load the model {name}: its checkpoint has {problem} weights: {names}.")
    return network


def load_config(name: str, revision: str | None) -> Any:
    """Return the configuration of a model, or of an adapter's base."""
    return load_pretrained(transformers.AutoConfig, *find_base_model(name) or (name, revision))


def find_dtype(name: str, revision: str | None = None, device: str | None = "auto") -> str:
    """Return the dtype that `dtype="auto"` selects for a model on `device`."""
    return select_dtype(load_config(name, revision).dtype, device)


def _drop_ignored_keys(config: Any, network_class: type) -> Any:
    """Copy `config` without the keys that neither its class nor the architecture's code names."""
    source, defaults = (
        inspect.getsource(inspect.getmodule(network_class) or network_class),
        vars(type(config)()),
    )
    effective = deepcopy(config)
    for key in vars(config):
        if key not in defaults and not key.startswith("_") and key not in source:
            del vars(effective)[key]
    return effective


def _check_architecture(name: str, config: Any) -> None:
    """Raise `LensError`, before any weight loads, if it cannot be supported."""
    prefix = f"{name} ({config.model_type}) is not supported"
    if config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        raise LensError(f"{prefix}: it has an encoder, and a causal language model is needed.")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LensError(f"{prefix}: it is not a causal language model.")
    network_class: type = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text_config = config.get_text_config()
    layer_types = getattr(_drop_ignored_keys(text_config, network_class), "layer_types", None) or ()
    if unsupported := ", ".join(sorted(set(layer_types) - SUPPORTED_LAYER_TYPES)):
        raise LensError(f"{prefix}: its {unsupported} layers cannot run on the prefix tree.")
    if getattr(network_class, "_is_stateful", False):
        raise LensError(f"{prefix}: its recurrent layers cannot run on the prefix tree.")
    if text_config is not config:
        raise LensError(f"{prefix}: it is a multimodal checkpoint, and a text-only one is needed.")
    if network_class.__name__ not in SUPPORTED_ARCHITECTURES:
        raise LensError(f"{prefix}: TransformerLens has no adapter for {network_class.__name__}.")


def _attach_tokenizer(bridge: Any, tokenizer: Any) -> None:
    """Make the bridge tokenize as `Model.encode` does. By default it adds a BOS token to every text."""
    bridge.tokenizer = own = deepcopy(tokenizer)
    own.pad_token = own.pad_token or own.eos_token
    adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
    bridge.cfg.default_prepend_bos = bridge.cfg.tokenizer_prepends_bos = adds_bos
    bridge.cfg.tokenizer_appends_eos = False
    tokenize = bridge._to_tokens_and_mask

    def tokenize_with_one_bos(input: Any, prepend_bos: bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if adds_bos and prepend_bos is not False:
            texts = [input] if isinstance(input, str) else input
            prepend_bos = not all(text.startswith(tokenizer.bos_token) for text in texts)
        return tokenize(input, prepend_bos, *args, **kwargs)

    bridge._to_tokens_and_mask = tokenize_with_one_bos


def wrap_network(network: Any, tokenizer: Any, name: str, revision: str) -> Model:
    """Wrap a transformers or PEFT network in a bridge, in place, and validate the engine against it."""
    outer, network = network.eval().requires_grad_(False), find_transformer(network)
    _check_architecture(name, network.config)
    network_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(network.config)]
    if not isinstance(network, network_class):
        raise LensError(f"{name} is a {type(network).__name__}, but a {network_class.__name__} is needed.")
    if str(network.dtype).removeprefix("torch.") not in DTYPES:
        raise LensError(f"The dtype of {name} must be one of {', '.join(DTYPES)}; got {network.dtype}.")
    config = _drop_ignored_keys(network.config, network_class)
    batch = build_validation_batch(tokenizer, network.device)
    if batch.max() >= config.vocab_size:
        raise LensError(f"The tokenizer has ids outside the {config.vocab_size} tokens of {name}.")
    if has_adapters := hasattr(outer, "peft_config"):
        check_adapters(outer, name)
        unmerge_disabled_layers(network)
    _wrapped_networks.add(network)
    upcast_emulated_linears(network)
    expected_logits = compute_reference_logits(outer, batch)
    if has_adapters:
        unwrap_adapter_layers(network)
    try:
        # Unlike `boot_transformers`, this loads no file and installs no package.
        bridge = build_bridge_from_module(network, network_class.__name__, hf_config=config, model_name=name)
        _attach_tokenizer(bridge, tokenizer)
        model = Model(bridge, tokenizer, name, revision, config)
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise LensError(
            f"{name} ({config.model_type}) is not supported: TransformerLens exposes no attention and MLP "
            f"in its blocks ({error})."
        ) from error
    validate_model(model, batch, expected_logits)
    return model


def _share_network(network: Any, tokenizer: Any) -> Model:
    transformer = find_transformer(network)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise LensError(
            f"A network in memory needs tokenizer= to be its transformers tokenizer; got {tokenizer!r:.80}."
        )
    name = f"{Path(transformer.name_or_path).name or type(transformer).__name__} (in memory)"
    wrap = partial(wrap_network, tokenizer=tokenizer, name=name, revision="")
    return SharedModel(getattr(network, "_orig_mod", network), tokenizer, wrap)  # without torch.compile


def load_model(
    name: str | Path | torch.nn.Module,
    dtype: str | torch.dtype = "auto",
    device: str = "auto",
    revision: str | None = None,
    device_map: str | dict[str, int | str] | None = None,
    *,
    tokenizer: Any = None,
) -> Model:
    """Load a causal language model. Code that comes with a model is never run.

    Args:
        name: A hub name; the directory of a model or of a PEFT adapter; or a transformers or PEFT model
            in memory. That one is not modified or copied, and the result follows later changes to it.
        dtype: "float32", "bfloat16" or "float16". "auto" keeps the saved half precision if the device is
            fast in it, and else selects float32.
        device: Such as "cpu" or "cuda:1". "auto" selects an accelerator if there is one.
        revision: A hub commit, branch or tag. The default is the main branch.
        device_map: "auto" spreads the model over several GPUs, in place of `device`.
        tokenizer: The tokenizer of a model in memory, which takes none of the other arguments.

    Raises:
        LensError: If the model cannot be loaded whole, or if the prefix tree would differ from a plain
            forward pass. The message names the cause.
    """
    if not isinstance(name, str | os.PathLike):
        if (dtype, device, revision, device_map) != ("auto", "auto", None, None):
            raise LensError(
                "dtype, device, revision and device_map do not apply to a network in memory: use its to()."
            )
        return _share_network(name, tokenizer)
    if tokenizer is not None:
        raise LensError(f"tokenizer applies to a network in memory, but {name} loads with its own.")
    model = load_checkpoint(name, dtype, device, revision, device_map)
    model.loaded_digest = compute_content_digest(model.network, model.tokenizer)
    return model


def load_checkpoint(name: Any, dtype: Any, device: str, revision: str | None, device_map: Any) -> Model:
    """Load a model by name, without the digest of its weights that detects a user's later edits."""
    name, dtype = (
        str(expand_path(name)) if str(name).startswith("~") else str(name),
        str(dtype).removeprefix("torch."),
    )
    if dtype not in ("auto", *DTYPES):
        raise LensError(f"dtype must be auto, {', '.join(DTYPES)}; got {dtype!r}.")
    device, revision = find_device(device), find_revision(name, revision)
    if _wrapped_networks:  # a bridge refers to itself, so a dropped model holds its memory until a collection
        gc.collect()
    base, config = find_base_model(name), load_config(name, revision)
    _check_architecture(name, config)
    tokenizer = load_pretrained(transformers.AutoTokenizer, *find_tokenizer_source(name, revision))
    network = load_network(
        transformers.AutoModelForCausalLM,
        *base or (name, revision),
        dtype=getattr(torch, select_dtype(config.dtype, device) if dtype == "auto" else dtype),
        device_map=device_map or device,
        attn_implementation="eager",  # the bridge's attention patterns need it
    )
    return wrap_network(load_adapter(network, name) if base else network, tokenizer, name, revision)
