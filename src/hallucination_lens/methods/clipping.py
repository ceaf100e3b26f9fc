"""Feature clipping (Chen et al., Section 3.2): cutting each neuron's rare extreme activations."""

lazy import torch
lazy from torch import Tensor

lazy from ..engine.executor import Hook, Nodes
lazy from ..engine.model import Bounds


def compute_percentile_bounds(features: Tensor, percentile: float) -> Bounds:
    """Compute each neuron's clipping thresholds, interpolated as NumPy does.

    Args:
        features: Activations [token, d].
        percentile: The lower percentile, from 0 to 50. The upper one is 100 minus it.

    Returns:
        The lower and the upper thresholds, each [d].
    """
    index = percentile / 100 * (len(features) - 1)
    below, above = int(index), min(int(index) + 1, len(features) - 1)
    # Only the few most extreme values matter, so nothing is sorted in full.
    by_neuron = features.T.float().contiguous()
    low, high = (by_neuron.topk(above + 1, largest=largest).values for largest in (False, True))
    fraction = index - below
    return low[:, below].lerp(low[:, above], fraction), high[:, below].lerp(high[:, above], fraction)


class FeatureBank:
    """The most recent `size` token embeddings, unclipped."""

    def __init__(self, features: Tensor, size: int) -> None:
        self.size, self.features = size, features[-size:]

    def add(self, features: Tensor) -> None:
        self.features = torch.cat([self.features, features])[-self.size :]


def build_clipping_hook(bounds: Bounds) -> Hook:
    """Clips the residual stream at every position but 0, whose huge values the model relies on."""

    def clip(activation: Tensor, nodes: Nodes) -> Tensor:
        clipped = activation.clamp(*(bound.to(activation.device) for bound in bounds))
        return torch.where(nodes.position[:, None] > 0, clipped, activation)

    return clip
