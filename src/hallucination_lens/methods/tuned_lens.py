"""The tuned lens (Belrose et al., 2023): an affine map per layer, fitted to the model's own output."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, rms_norm

from ..datasets.loader import load_text
from ..engine.cpu_linear import build_linear_overrides, select_product_dtype
from ..engine.hub import matches_revision
from ..engine.model import Model
from ..engine.scheduler import capture_states
from ..errors import LensError
from ..utils.files import expand_path, write_atomically

FORMAT = "1"
SEQUENCE_LENGTH = 64
TOKENS_PER_STEP = 256
RIDGE = 1.0  # in units of a feature's variance, times d / tokens
VOCABULARY_BOOST = 10_000  # a token with a mean probability above 1 in this many is always read
LEARNING_RATE = 0.3  # divided by d


def _apply_rms_norm(states: Tensor) -> Tensor:
    """Scale states to unit RMS. Their norm grows a hundredfold with depth, and the readout ignores it."""
    return rms_norm(states.float(), states.shape[-1:])


@dataclass(frozen=True, eq=False)
class TunedLens:
    """Predicts the final state from each block's input: RMSNorm(x_l) · weight[l] + bias[l].

    Attributes:
        weight: [L, d, d].
        bias: [L, d].
        model_name: The model that it was trained on.
        model_revision: That model's commit or content digest.
    """

    weight: Tensor
    bias: Tensor
    model_name: str
    model_revision: str

    def check_model(self, model: Model) -> None:
        if not matches_revision(model.name, model.revision, self.model_revision):
            raise LensError(
                f"This lens was trained on {self.model_name} ({self.model_revision[:8]}), "
                f"not on {model.name} ({model.revision[:8]}). Train one with hl.train_tuned_lens(model)."
            )

    def to(self, device: torch.device) -> TunedLens:
        return replace(self, weight=self.weight.to(device), bias=self.bias.to(device))

    def translate(self, states: Tensor) -> Tensor:
        """Map each block's input to a prediction of the final state.

        Args:
            states: Residual states [token, L + 1, d].

        Returns:
            The same shape, in float32. The final state passes through.
        """
        weight, bias = self.weight.to(states.device), self.bias.to(states.device)
        mapped = torch.baddbmm(bias[:, None], _apply_rms_norm(states[:, :-1]).transpose(0, 1), weight)
        return torch.cat([mapped.transpose(0, 1), states[:, -1:].float()], dim=1)

    def save(self, path: str | Path) -> None:
        """Write the lens atomically, as safetensors.

        Args:
            path: The file to create or replace.

        Raises:
            LensError: If it cannot be written.
        """
        metadata = {"format": FORMAT, "model": json.dumps([self.model_name, self.model_revision])}
        tensors = {"weight": self.weight.contiguous(), "bias": self.bias.contiguous()}
        write_atomically(expand_path(path), safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: str | Path) -> TunedLens:
        """Read a lens that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The lens, on the CPU.

        Raises:
            LensError: If the file is unreadable, or is not a tuned lens.
        """
        try:
            with safetensors.safe_open(expand_path(path), "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise LensError(f"{path} is not a tuned lens of format {FORMAT}.")
                return cls(file.get_tensor("weight"), file.get_tensor("bias"), *json.loads(metadata["model"]))
        except (OSError, safetensors.SafetensorError) as error:
            raise LensError(f"Cannot read the tuned lens {path}: {error}") from error


def collect_states(model: Model, texts: Sequence[str], tokens: int) -> tuple[Tensor, list[int]]:
    """Up to `tokens` CPU states [token, L + 1, d] from the start of shuffled texts, and each text's count.

    Position 0 is left out: it is an attention sink, with over 100 times the usual norm.
    """
    sequences: list[list[int]] = []
    starts = [0]
    for index in np.random.default_rng(0).permutation(len(texts)).tolist():
        if starts[-1] >= tokens:
            break
        length = min(SEQUENCE_LENGTH, model.context_length, tokens - starts[-1] + 1)
        if len(sequence := model.encode(texts[index])[:length]) > 1:
            sequences.append(sequence)
            starts.append(starts[-1] + len(sequence) - 1)
    if not sequences:
        raise LensError("A tuned lens needs texts of two tokens or more.")
    states = torch.empty(starts[-1], model.layers + 1, model.width, dtype=model.dtype)
    for index, sequence_states in capture_states(model, sequences, model.residual_names, whole_prompt=True):
        states[starts[index] : starts[index + 1]] = sequence_states[1:]
    return states, np.diff(starts).tolist()


def compute_lens_kl(model: Model, states: Tensor, lens: TunedLens | None = None) -> Tensor:
    """States [token, L + 1, d] -> [token, L]: KL(final distribution ‖ lens distribution), in nats."""
    readout = partial(model.readout, linears=build_linear_overrides(model.onednn_linears))
    parts, lens = [], lens and lens.to(model.device)
    with torch.inference_mode():
        for block in states.split(model.settings.readout_rows):
            block = block.to(model.device)
            *layers, last = (lens.translate(block) if lens else block).unbind(dim=1)
            final = readout(last).float().softmax(dim=-1)
            entropy = torch.special.entr(final).sum(dim=-1)
            cross = [-readout(layer).float().log_softmax(dim=-1).mul_(final).sum(dim=-1) for layer in layers]
            parts.append((torch.stack(cross, dim=1) - entropy[:, None]).cpu())
    return torch.cat(parts)


def _fit_ridge(states: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of the ridge regression from `states` [token, d] to `target`."""
    mean = states.mean(dim=0)
    centred = states - mean
    covariance = centred.T @ centred
    # Each feature is penalised on its own scale, since a few are far larger than the rest.
    covariance.diagonal().mul_(1 + RIDGE * states.shape[1] / len(states)).add_(1e-3)
    weight = torch.linalg.solve(covariance, centred.T @ target)
    return weight, target.mean(dim=0) - mean @ weight


def _sample_vocabulary(logits: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return a batch's likely tokens and a sample of the rest, with their log inclusion probabilities.

    Subtracting that log from a logit corrects for the tokens that were not sampled. A step then reads a
    few thousand rows of the unembedding, in place of all.
    """
    inclusion = (VOCABULARY_BOOST * logits.softmax(dim=-1).mean(dim=0) + 1000 / logits.shape[1]).clamp(max=1)
    tokens = (torch.rand(len(inclusion), generator=generator).to(inclusion.device) < inclusion).nonzero()[
        :, 0
    ]
    return tokens, inclusion[tokens].log()


def _build_training_steps(model: Model, final_states: Tensor, steps: int) -> list[tuple[Tensor, ...]]:
    """Return each step's rows, sampled vocabulary, log inclusion probabilities and target, on the CPU."""
    generator = torch.Generator().manual_seed(0)
    epochs = 1 + steps * TOKENS_PER_STEP // len(final_states)
    order = torch.cat([torch.randperm(len(final_states), generator=generator) for _ in range(epochs)])
    training_steps = []
    for rows in order.split(TOKENS_PER_STEP)[:steps]:
        logits = model.readout(final_states[rows]).float()
        tokens, log_inclusion = _sample_vocabulary(logits, generator)
        target = (logits[:, tokens] - log_inclusion).softmax(dim=-1)
        training_steps.append(tuple(part.cpu() for part in (rows, tokens, log_inclusion, target)))
    return training_steps


def fit_lens(model: Model, states: Tensor, steps: int) -> TunedLens:
    """Fit the maps to states [token, L + 1, d]: ridge regression to the final state, then Adam on KL.

    Layers are fitted in turn, so the device holds one layer's states and map at a time.
    """
    training_steps = _build_training_steps(model, states[:, -1], steps)
    final = _apply_rms_norm(states[:, -1].to(model.device))
    dtype = select_product_dtype(model.dtype, model.device)
    weights, biases = (
        torch.empty(model.layers, model.width, model.width),
        torch.empty(model.layers, model.width),
    )
    for layer in range(model.layers):
        inputs = _apply_rms_norm(states[:, layer].to(model.device))
        weight, bias = _fit_ridge(inputs, final)
        optimizer = torch.optim.Adam([weight.requires_grad_(), bias.requires_grad_()], fused=True)
        for step, parts in enumerate(training_steps):
            rows, tokens, log_inclusion, target = (part.to(model.device) for part in parts)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE / model.width * (1 - step / steps)
            with torch.enable_grad():
                predicted_state = inputs[rows].to(dtype) @ weight.to(dtype) + bias
                logits = model.readout(predicted_state, tokens=tokens).float()
                cross_entropy(logits - log_inclusion, target).backward()
            optimizer.step()
            optimizer.zero_grad()
        weights[layer], biases[layer] = weight.detach(), bias.detach()
    return TunedLens(weights, biases, model.name, model.revision)


def train_tuned_lens(
    model: Model, texts: Sequence[str] | None = None, tokens: int = 16_000, steps: int = 60
) -> TunedLens:
    """Train a tuned lens for any model.

    Args:
        model: A loaded model.
        texts: The training texts, of which the first 64 tokens are used. The default is WikiText-2.
        tokens: The maximum number of training tokens.
        steps: The number of Adam steps for each layer, after a ridge regression.

    Returns:
        A lens with weights [L, d, d], valid for this model only.

    Raises:
        LensError: If `texts` is one string, or has no text of two tokens or more.
    """
    if isinstance(texts, str):
        raise LensError("Expected a list of texts, but got one string.")
    model = model.get_snapshot()
    states, _ = collect_states(model, load_text("wikitext2-valid") if texts is None else texts, tokens)
    return fit_lens(model, states, steps)
