"""Reductions over rows of logits, and the choice of each next token. All of it runs on the device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..generation import Sampling
from .device import get_device_settings

BLOCK_SIZE = 128


def compute_top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(k)` in float32. The k largest lie in the k blocks with the largest maxima."""
    row_count, vocabulary_size = logits.shape
    block_count = vocabulary_size // BLOCK_SIZE
    if block_count <= 4 * k:
        return logits.float().topk(k)
    blocks = logits[:, : block_count * BLOCK_SIZE].unflatten(1, (block_count, BLOCK_SIZE))
    ids = torch.arange(vocabulary_size, device=logits.device)
    candidates = (blocks.amax(dim=-1).topk(k).indices[:, :, None] * BLOCK_SIZE + ids[:BLOCK_SIZE]).flatten(1)
    candidates = torch.cat([candidates, ids[block_count * BLOCK_SIZE :].expand(row_count, -1)], dim=1)
    values, indices = logits.gather(1, candidates).float().topk(k)
    return values, candidates.gather(1, indices)


def _split_rows(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    row_count = get_device_settings(tensors[0].device).reduction_rows
    return zip(*(tensor.split(row_count) for tensor in tensors), strict=True)


def compute_log_normalizers(logits: Tensor, maxima: Tensor) -> Tensor:
    """Return each row's logsumexp in float32, given its maximum."""
    sums = [
        part.to(torch.float32, copy=True).sub_(maximum).exp_().sum(dim=-1)
        for part, maximum in _split_rows(logits, maxima[:, None])
    ]
    return maxima + torch.cat(sums).log()


def compute_ranks(logits: Tensor, rows: Tensor, target_logits: Tensor) -> Tensor:
    """Return 1 plus the number of logits above the target's, in each of `rows`."""
    counts = [
        logits.index_select(0, part).float().gt_(target).sum(dim=-1)
        for part, target in _split_rows(rows, target_logits[:, None])
    ]
    return 1 + torch.cat(counts)


def sample_columns(
    top_logits: Tensor, sampling: Sampling, rows: Tensor, uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Draw a column of descending logits [row, k] for each of `rows`, by inverting the CDF at its uniform.

    Also return the row's largest log-probability after temperature, top-k and top-p.
    """
    scaled = top_logits[:, : sampling.top_k or None].to(uniforms.dtype) / sampling.temperature
    probabilities = scaled.softmax(dim=-1)
    if sampling.top_p < 1:
        probabilities *= probabilities.cumsum(dim=-1) - probabilities < sampling.top_p
    cumulative = probabilities.cumsum(dim=-1)
    cumulative /= cumulative[:, -1:].clone()
    columns = [
        torch.searchsorted(cumulative[part], uniform, right=True)[:, 0]
        for part, uniform in zip(
            *(x.split(1 + 2**22 // scaled.shape[1]) for x in (rows, uniforms[:, None])), strict=True
        )
    ]
    return torch.cat(columns).clamp(max=scaled.shape[1] - 1), cumulative[rows, 0].log()
