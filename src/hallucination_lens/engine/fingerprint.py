"""Digests of a network and a tokenizer that are in memory."""

import hashlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..utils.hashing import compute_digest, compute_sha256

_BLOCK_LENGTH = 2**19
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32}
# Training and saving set these, and none changes the output in evaluation mode.
_IGNORED_SETTINGS = frozenset(
    {"training", "gradient_checkpointing", "use_cache", "architectures", "dtype", "transformers_version"}
)
_PEFT_SETTINGS = ("_active_adapter", "_disable_adapters")
_SCALAR_TYPES = (bool, int, float, str)


@cache
def _get_multipliers(device: torch.device) -> Tensor:
    stream = bytearray(hashlib.shake_128().digest(8 * _BLOCK_LENGTH))
    return (torch.frombuffer(stream, dtype=torch.int64) | 1).to(device)


def _compute_checksums(tensor: Tensor) -> list[int]:
    """Return a multilinear hash modulo 2**64 of each block's bits. Weights never leave their device."""
    words = tensor.detach().contiguous().view(-1).view(_INTEGER_DTYPES[tensor.element_size()])
    multipliers = _get_multipliers(tensor.device)
    sums = [(block * multipliers[: len(block)]).sum() for block in words.split(_BLOCK_LENGTH)]
    return torch.stack(sums).tolist()


def list_tensors(network: Any) -> list[Tensor]:
    return [*network.parameters(), *network.buffers()]


def compute_tensor_digest(tensors: Iterable[Tensor]) -> str:
    """Hash the values themselves, since an edit through `.data` leaves no other trace."""
    return compute_digest([(str(t.dtype), t.shape, _compute_checksums(t)) for t in tensors])


def _is_setting(value: Any) -> bool:
    if type(value) in (list, dict):
        return all(type(v) in _SCALAR_TYPES for v in (value.values() if type(value) is dict else value))
    return type(value) in _SCALAR_TYPES


def describe_modules(network: Any) -> str:
    """Return the modules' types and settings, which include the active adapters and their scales."""
    settings = [
        [(name, type(module).__name__)]
        + [
            (key, value)
            for key, value in vars(module).items()
            if (key[0] != "_" or key in _PEFT_SETTINGS)
            and key not in _IGNORED_SETTINGS
            and _is_setting(value)
        ]
        for name, module in network.named_modules()
        if module is not network  # it holds the path, and what a trainer records
    ]
    return repr(settings)


def describe_configuration(network: Any, tokenizer: Any) -> str:
    """Return the settings of the network and the tokenizer, without the vocabulary."""
    config = {key: value for key, value in vars(network.config).items() if key[0] != "_"}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stages = (
        getattr(backend, name, None) for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    )
    # A pad token is never encoded, and trainers assign one.
    return repr(
        [
            sorted(item for item in config.items() if item[0] not in {*_IGNORED_SETTINGS, "pad_token_id"}),
            network.generation_config.eos_token_id,
            [
                tokenizer.chat_template,
                tokenizer.bos_token,
                tokenizer.eos_token,
                tokenizer.split_special_tokens,
            ],
            sorted(tokenizer.added_tokens_decoder.items()),
            [stage.__getstate__() for stage in stages],
        ]
    )


def compute_content_digest(network: Any, tokenizer: Any) -> str:
    """Hash the weights, the configuration and the tokenizer, identically in any process, on any device."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        vocabulary = compute_sha256(backend.model.__getstate__())
    else:
        vocabulary = compute_digest(tokenizer.get_vocab())
    weights = compute_tensor_digest(list_tensors(network))
    return compute_digest(weights, describe_configuration(network, tokenizer), vocabulary)
