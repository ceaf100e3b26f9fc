"""PEFT adapters: loading one onto its base, and removing the wrappers that TransformerLens cannot read."""

from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from safetensors import SafetensorError

from ..errors import LensError

_FUSED_PROJECTIONS = ("c_attn", "query_key_value", "qkv_proj", "gate_up_proj", "Wqkv", "W_pack")


def load_adapter(network: Any, directory: str) -> Any:
    """Return `network` with the adapter in `directory`. An adapter that holds embeddings sets their count."""
    embeddings = network.get_input_embeddings()
    prefix = next(name for name, module in network.named_modules() if module is embeddings)
    try:
        for key, weight in peft.load_peft_weights(directory, "cpu").items():
            if key.endswith((f"{prefix}.weight", f"{prefix}.base_layer.weight")):
                network.resize_token_embeddings(len(weight), mean_resizing=False)
        return peft.PeftModel.from_pretrained(network, directory, strict_adapter_check="error")
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise LensError(f"Cannot load the adapter {directory}: {error!s:.500}") from error


def check_adapters(network: Any, name: str) -> None:
    """Raise `LensError` for an adapter that acts outside the network's modules."""
    for config in network.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise LensError(
                f"{name} is not supported: its {type(config).__name__} adapter adds virtual tokens or "
                "depends on invocation tokens. An adapter of the weights, such as LoRA, is needed."
            )


def _merge_layer(layer: Any) -> Any:
    """Return the base layer with the active adapters applied to a copy of its weights."""
    base = layer.get_base_layer()
    for name, parameter in list(base.named_parameters(recurse=False)):
        setattr(base, name, torch.nn.Parameter(parameter.clone(), requires_grad=False))
    if layer.merged and layer.disable_adapters:
        layer.unmerge()
    elif not (layer.merged or layer.disable_adapters):
        layer.merge()
    return base


def unmerge_disabled_layers(network: Any) -> None:
    """Unmerge copies. In a forward pass, such a layer would subtract its adapter from shared weights."""
    for module in network.modules():
        if isinstance(module, BaseTunerLayer) and module.merged and module.disable_adapters:
            _merge_layer(module)


def unwrap_adapter_layers(network: Any) -> None:
    """Replace PEFT's wrappers by plain modules wherever weights are read directly, in place.

    Those are the output layer, and the fused projections that the bridge splits. No shared weight changes.
    """
    head = network.get_output_embeddings()
    for name, module in list(network.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            is_active = not module.disable_adapters and {*module.active_adapters} <= {*module.modules_to_save}
            network.set_submodule(name, module.unload_and_optionally_merge_module(is_active, False, None))
        elif isinstance(module, TrainableTokensWrapper):
            network.set_submodule(name, _merge_layer(module.token_adapter))
        elif isinstance(module, BaseTunerLayer) and (module is head or name.endswith(_FUSED_PROJECTIONS)):
            network.set_submodule(name, _merge_layer(module))
