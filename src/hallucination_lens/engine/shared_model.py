"""A model that follows a user's network, through a copy of its modules that shares its weights."""

import threading
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import transformers

from ..errors import LensError
from ..utils.hashing import compute_digest
from .fingerprint import (
    compute_content_digest,
    compute_tensor_digest,
    describe_configuration,
    describe_modules,
    list_tensors,
)
from .model import Model

_LIBRARIES_WITH_HOOKS = ("transformers", "peft", "accelerate")


def find_transformer(network: Any) -> Any:
    """Return the transformers model inside any wrappers, such as those of PEFT and `torch.compile`."""
    for module in network.modules() if isinstance(network, torch.nn.Module) else ():
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise LensError(
        f"Expected a name, a directory, or a transformers or PEFT model, but got a {type(network).__name__}."
    )


def _check_modules(network: Any) -> None:
    """Raise `LensError` for what no digest can cover: a user's forward hooks, and offloaded weights."""
    for name, module in network.named_modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if getattr(hook, "func", hook).__module__.partition(".")[0] not in _LIBRARIES_WITH_HOOKS:
                raise LensError(
                    f"The module {name!r} has a forward hook. It expects plain batches and would be wrong on "
                    "the prefix tree. Remove it, and pass it as hooks={name: function} instead."
                )
    if any(tensor.is_meta for tensor in list_tensors(network)):
        raise LensError("The network has offloaded or uninitialised weights, on the meta device.")


def _copy_modules(network: Any) -> Any:
    """Copy the modules and the configuration. The copy's frozen parameters share the original's memory."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in list_tensors(network)}
    for parameter in network.parameters():
        if type(parameter) is torch.nn.Parameter or parameter.requires_grad:  # else it is quantized
            memo[id(parameter)] = torch.nn.Parameter(parameter.detach(), requires_grad=False)
    copied = deepcopy(network, memo)
    for module in copied.modules():
        if "_original_forward" in vars(module):  # mixed-precision training wraps `forward` in autocast
            module.forward = module._original_forward
    find_transformer(copied).set_attn_implementation("eager")
    return copied


def _list_addresses(network: Any) -> list[int]:
    return [tensor.untyped_storage().data_ptr() for tensor in list_tensors(network) if tensor.numel()]


class _Source:
    """A user's network, and the `Model` of its latest state."""

    def __init__(self, network: Any, tokenizer: Any, wrap: Callable[[Any], Model]) -> None:
        self.network, self.tokenizer, self.wrap = network, tokenizer, wrap
        self.lock = threading.Lock()
        self.model: Model | None = None
        self.state: list[Any] = []
        self.has_copied_weights = False

    def _describe_state(self) -> list[Any]:
        """Shared weights need no digest: the model reads their current values."""
        transformer = find_transformer(self.network)
        tensors = list_tensors(transformer)
        return [
            describe_modules(transformer),
            describe_configuration(transformer, self.tokenizer),
            [(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors],
            self.has_copied_weights and compute_tensor_digest(tensors),
        ]

    def compute_revision(self) -> str:
        transformer = find_transformer(self.network)
        return compute_digest(
            compute_content_digest(transformer, self.tokenizer), describe_modules(transformer)
        )

    def get_model(self) -> Model:
        with self.lock:
            _check_modules(self.network)
            if self.model is None or self._describe_state() != self.state:
                self.model = None
                # The bridge initialises layers at random, which must not advance a training run's generator.
                with torch.random.fork_rng([]), torch.inference_mode(False):
                    model = self.wrap(_copy_modules(self.network))
                model.get_revision = model.compute_revision = self.compute_revision  # type: ignore[method-assign]
                addresses = {
                    parameter.untyped_storage().data_ptr() for parameter in model.bridge.parameters()
                }
                self.has_copied_weights = not addresses <= set(_list_addresses(self.network))
                self.model, self.state = model, self._describe_state()
            return self.model


class SharedModel(Model):
    """Each attribute comes from a snapshot, which is rebuilt if the user's network has changed."""

    def __init__(self, network: Any, tokenizer: Any, wrap: Callable[[Any], Model]) -> None:
        self._source = _Source(network, tokenizer, wrap)
        self.name, self.tokenizer, self.hooks = self._source.get_model().name, tokenizer, {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.get_snapshot(), name)

    def get_snapshot(self) -> Model:
        return self._source.get_model().with_hooks(self.hooks)

    def compute_revision(self) -> str:
        return self._source.compute_revision()
