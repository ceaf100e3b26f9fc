"""Faster linear layers on a CPU, where torch's default kernel is slow."""

from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch import Tensor, nn

# Packing a matrix speeds up only products of few rows, and costs about as much as this many of them save.
CALLS_BEFORE_PACKING = 24
PACKING_ROW_RANGE = range(2, 129)
MAX_PACKED_MEMORY_SHARE = 1 / 8
# With AVX2 alone, torch's default kernel, MKL, is the faster one on many rows of a narrow layer.
MIN_MKL_ROWS, MAX_MKL_OUTPUTS = 256, 4096
UPCAST_BLOCK_SIZE = 2**20  # weights converted at once, so that the copy stays in the CPU's cache
MIN_UPCAST_ROWS = 3


def _multiply_with_onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")  # type: ignore[no-any-return]


class _OneDnnLinear:
    """A `forward` without gradients. It may copy the weights, so it serves one engine call only."""

    def __init__(self, linear: nn.Linear, may_pack: bool) -> None:
        self.weight: Tensor = linear.weight
        self.bias, self.may_pack, self.call_count = linear.bias, may_pack, 0
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        self.prefers_mkl = is_avx2 and linear.out_features <= MAX_MKL_OUTPUTS

    def __call__(self, inputs: Tensor) -> Tensor:
        row_count = inputs.numel() // inputs.shape[-1]
        if row_count >= MIN_MKL_ROWS and self.prefers_mkl and not self.weight.is_mkldnn:
            return nn.functional.linear(inputs, self.weight, self.bias)
        self.call_count += row_count in PACKING_ROW_RANGE
        if self.may_pack and self.call_count > CALLS_BEFORE_PACKING:
            self.weight, self.may_pack = torch.ops.mkldnn._reorder_linear_weight(self.weight, 256), False
        return _multiply_with_onednn(inputs, self.weight, self.bias)


def _has_native_kernel(dtype: torch.dtype) -> bool:
    if dtype == torch.float32 or not torch.backends.mkldnn.is_available():
        return dtype == torch.float32
    operators = torch.ops.mkldnn
    return bool(
        operators._is_mkldnn_bf16_supported()
        if dtype == torch.bfloat16
        else operators._is_mkldnn_fp16_supported()
    )


def select_product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype in which to multiply matrices of `dtype`: float32 if the CPU would emulate it."""
    return dtype if device.type != "cpu" or _has_native_kernel(dtype) else torch.float32


def _list_cpu_linears(network: nn.Module) -> list[nn.Linear]:
    return [module for module in network.modules() if type(module) is nn.Linear and module.weight.is_cpu]


def _multiply_in_float32(linear: nn.Linear, inputs: Tensor) -> Tensor:
    if (row_count := inputs.numel() // linear.in_features) < MIN_UPCAST_ROWS:
        return nn.functional.linear(inputs, linear.weight, linear.bias)
    # oneDNN's operator has no gradient.
    uses_onednn = row_count < MIN_MKL_ROWS and torch.is_inference_mode_enabled()
    multiply = (
        _multiply_with_onednn
        if uses_onednn and torch.backends.mkldnn.is_available()
        else nn.functional.linear
    )
    rows, blocks = inputs.float(), linear.weight.split(max(1, UPCAST_BLOCK_SIZE // linear.in_features))
    biases = [None] * len(blocks) if linear.bias is None else linear.bias.float().split(len(blocks[0]))
    pairs = zip(blocks, biases, strict=True)
    return torch.cat([multiply(rows, block.float(), bias).to(inputs.dtype) for block, bias in pairs], dim=-1)


def upcast_emulated_linears(network: nn.Module) -> None:
    """Make half-precision layers multiply in float32 if the CPU has no kernel for their dtype.

    Their inputs, weights and outputs keep that dtype, and a native kernel accumulates in float32 too.
    """
    for linear in _list_cpu_linears(network):
        if linear.weight.is_floating_point() and not _has_native_kernel(linear.weight.dtype):
            linear.forward = partial(_multiply_in_float32, linear)  # type: ignore[method-assign]


def list_onednn_linears(network: nn.Module) -> list[nn.Linear]:
    """Return the layers to run through oneDNN. On AMD CPUs, it is mostly faster than torch's default."""
    if not torch.backends.mkldnn.is_available():
        return []
    dtypes = [dtype for dtype in (torch.float32, torch.bfloat16) if _has_native_kernel(dtype)]
    return [linear for linear in _list_cpu_linears(network) if linear.weight.dtype in dtypes]


def build_linear_overrides(linears: list[nn.Linear]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a `forward` for each layer. Weights are packed only if their copies fit easily in memory."""
    byte_count = sum(linear.weight.nbytes for linear in linears)
    may_pack = byte_count < MAX_PACKED_MEMORY_SHARE * psutil.virtual_memory().total
    return {linear: _OneDnnLinear(linear, may_pack) for linear in linears}
