"""Every rule that depends on the device: which one, its precision, its batch sizes and its memory."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..errors import LensError


@dataclass(frozen=True)
class DeviceSettings:
    batch_size: int
    """Nodes in one forward pass."""
    readout_rows: int
    """Vocabulary-sized rows of logits that exist at once."""
    reduction_rows: int
    """Rows of logits that one reduction covers. On a CPU they fit its cache in float32."""
    tile_sizes: tuple[int, ...]
    key_fetch_cost: int
    """The cost of fetching one key for a tile, in units of one node attending to one key."""
    bucket_ratio: float
    """Tiles whose key counts are within this ratio share one attention call."""
    fetch_bytes: int
    """The keys that one attention call fetches, unless one tile has more. On a CPU they fit its cache."""


CPU_SETTINGS = DeviceSettings(1024, 256, 8, (1, 2, 4, 8, 16, 32, 64, 128, 256), 8, 1.3, 6 * 2**20)
ACCELERATOR_SETTINGS = DeviceSettings(4096, 1024, 1024, (16, 32, 64, 128, 256), 96, 2, 2**30)


def get_device_settings(device: torch.device) -> DeviceSettings:
    return CPU_SETTINGS if device.type == "cpu" else ACCELERATOR_SETTINGS


def find_device(device: str = "auto") -> str:
    """Resolve "auto" to the accelerator, if there is one. Raise `LensError` for an absent device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    names = ["cpu"]
    if accelerator is not None:
        names += [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())]
        names.append(accelerator.type)
    if device not in ("auto", *names):
        raise LensError(f"There is no device {device!r} here. Choose from auto, {', '.join(names)}.")
    return names[-1] if device == "auto" else device


def select_dtype(saved_dtype: torch.dtype | None, device: str | None) -> str:
    """Return the half precision that the weights were saved in if `device` is fast in it, and else float32.

    A model that was not saved in bfloat16 may not survive it: GPT-2's logits would move in steps of 0.5.
    With `device=None`, the model is to run on a GPU of another machine.
    """
    device_type = torch.device(find_device(device)).type if device else "remote"
    if device_type == "cpu":
        has_bfloat16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    else:
        has_bfloat16 = device_type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if saved_dtype == torch.bfloat16 and has_bfloat16:
        return "bfloat16"
    return "float16" if saved_dtype == torch.float16 and device_type != "cpu" else "float32"


def get_cache_budget(device: torch.device) -> int:
    """Return the bytes that cached nodes may take: 40% of a GPU's free memory, or a quarter of the RAM."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().total) // 4
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.4 * (torch.cuda.mem_get_info(device)[0] + reusable_bytes))


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """On CUDA, the copy does not wait for the kernels that are queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def select_attention_backends(device: torch.device) -> AbstractContextManager[object]:
    """Exclude cuDNN, which builds a plan for every new shape: each batch of nodes has one."""
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends) if device.type == "cuda" else nullcontext()
