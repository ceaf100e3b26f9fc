"""Lens curves, an ablation scan and training a tuned lens, beside the peers."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch
from generate_peer import load_plain_network
from other_tools import PeerProcess
from timing import (
    PROFILE,
    ROUND_COUNT,
    Peer,
    build_comparison_row,
    compare_with_peers,
    load_pinned_model,
    measure_seconds,
    save_results,
)
from torch.nn.functional import cross_entropy, rms_norm
from transformer_lens.tools.analysis.logit_lens import logit_lens

import hallucination_lens as hl
from hallucination_lens.datasets import load_text
from hallucination_lens.methods.tuned_lens import (
    SEQUENCE_LENGTH,
    TOKENS_PER_STEP,
    collect_states,
    compute_lens_kl,
)
from hallucination_lens.studies.known_facts import build_fact_items

ADAM_STEPS = 60


def build_fact_prompts(model, count):
    facts = build_fact_items(PROFILE, 1, None).ordered[::-1][:count]
    pairs = [(prompt, model.target_token(prompt, fact.target)) for fact in facts for prompt in fact.prompts]
    return pairs[:count]


def compute_our_curves(model, pairs):
    return hl.lens_curves(model, *zip(*pairs, strict=True))


@torch.inference_mode()
def run_batched_logit_lens(model, pairs, batch_size):
    """Batch prompts of equal length, so that no padding is needed."""
    by_length = defaultdict(list)
    for prompt, target in pairs:
        by_length[len(tokens := model.encode(prompt))].append([*tokens, target])
    for rows in by_length.values():
        for batch in torch.tensor(rows, device=model.device).split(batch_size):
            logit_lens(model.bridge, batch[:, :-1], targets=batch[:, -1], return_type="log_probs")


def benchmark_curves():
    model = load_pinned_model()
    peer = Peer("TransformerLens logit_lens", partial(run_batched_logit_lens, model), (16, 64))
    save_results(
        "peers",
        compare_with_peers(
            "Logit-lens curves",
            partial(compute_our_curves, model),
            [peer],
            build_fact_prompts(model, 256 * ROUND_COUNT),
        ),
    )
    model = load_pinned_model(dtype="float32")  # tuned-lens does not run in bfloat16
    with PeerProcess("tuned-lens", model) as run:
        peers, pairs = [Peer("tuned-lens", run, sample_size=4)], build_fact_prompts(model, 64 * ROUND_COUNT)
        save_results(
            "peers",
            compare_with_peers(
                "Logit-lens curves, float32", partial(compute_our_curves, model), peers, pairs
            ),
        )


@torch.inference_mode()
def ablate_by_layer(model, network, pairs, batch_size):
    """Run one batch per layer, with a row for each module and position."""

    def zero_outputs(rows, module, inputs, output):
        (output[0] if isinstance(output, tuple) else output)[rows, range(len(rows))] = 0

    for prompt, target in pairs:
        tokens = torch.tensor(model.encode(prompt), device=model.device)
        count = len(tokens)
        for block in network.base_model.layers:
            with (
                block.self_attn.register_forward_hook(partial(zero_outputs, range(count))),
                block.mlp.register_forward_hook(partial(zero_outputs, range(count, 2 * count))),
            ):
                output = network(tokens.expand(2 * count, -1), logits_to_keep=1, use_cache=False)
                output.logits[:, -1].float().softmax(dim=-1)[:, target].tolist()


def benchmark_ablation():
    model = load_pinned_model()
    pairs = [pair for pair in build_fact_prompts(model, 400) if len(model.encode(pair[0])) == 11]
    peer = Peer("hooks, batched by layer", partial(ablate_by_layer, model, load_plain_network(model)))

    def run_ours(round_pairs):
        return [hl.ablation_effects(model, *pair) for pair in round_pairs]

    save_results(
        "peers", compare_with_peers("Ablation scan, 11 tokens", run_ours, [peer], pairs[:ROUND_COUNT])
    )


class AdamFromIdentity:
    """Standard tuned-lens training. Layers are independent, so only `layers` are trained and timed."""

    def __init__(self, model, texts, layers):
        self.model, self.network, self.layers = model, load_plain_network(model).requires_grad_(False), layers
        encoded = [model.encode(texts[index]) for index in np.random.default_rng(0).permutation(len(texts))]
        full_sequences = [tokens[:SEQUENCE_LENGTH] for tokens in encoded if len(tokens) >= SEQUENCE_LENGTH]
        self.batches = torch.tensor(full_sequences, device=model.device).split(
            TOKENS_PER_STEP // SEQUENCE_LENGTH
        )

    def compute_logits(self, states, weight, bias):
        mapped = rms_norm(states.float(), states.shape[-1:]).to(states.dtype) @ weight.to(states.dtype) + bias
        return self.network.lm_head(self.network.base_model.norm(mapped.to(states.dtype))).float()

    def train(self):
        """Train, and return the time in seconds extrapolated to all layers."""
        identity = torch.eye(self.model.width, device=self.model.device)
        self.affine_maps = [
            [tensor.clone().requires_grad_() for tensor in (identity, identity[0] * 0)] for _ in self.layers
        ]
        optimiser = torch.optim.Adam(
            [tensor for pair in self.affine_maps for tensor in pair], 1e-3, fused=True
        )
        captured, total_seconds = {}, 0

        def capture_states(batch):
            output = self.network(batch, output_hidden_states=True, use_cache=False)
            captured["target"] = output.logits[:, 1:].flatten(0, 1).float().softmax(dim=-1)
            captured["states"] = [output.hidden_states[layer][:, 1:].flatten(0, 1) for layer in self.layers]

        def run_adam_step():
            for states, pair in zip(captured["states"], self.affine_maps, strict=True):
                cross_entropy(self.compute_logits(states, *pair), captured["target"]).backward()
            optimiser.step()
            optimiser.zero_grad()

        for batch in self.batches[:ADAM_STEPS]:
            total_seconds += measure_seconds(capture_states, batch)
            total_seconds += measure_seconds(run_adam_step) * self.model.layers / len(self.layers)
        return total_seconds

    @torch.inference_mode()
    def compute_kl(self, states):
        final = self.model.readout(states[:, -1]).float().log_softmax(dim=-1)
        pairs = zip(self.layers, self.affine_maps, strict=True)
        predictions = [
            self.compute_logits(states[:, layer], *pair).log_softmax(dim=-1) for layer, pair in pairs
        ]
        return float(
            np.mean(
                [float((final.exp() * (final - prediction)).sum(dim=-1).mean()) for prediction in predictions]
            )
        )


def benchmark_tuned_lens():
    """Train all layers, doubling the token count until the held-out KL reaches the peer's."""
    model, texts = load_pinned_model(), load_text("wikitext2-valid")
    peer = AdamFromIdentity(model, texts, layers=[model.layers // 2])
    held_out, _ = collect_states(model, load_text("wikitext2-test"), 512)
    peer_seconds, tokens, lenses = [peer.train()], 2000, []
    target_kl = peer.compute_kl(held_out)

    def train():
        return measure_seconds(
            lambda: lenses.append(hl.train_tuned_lens(model, texts, tokens, tokens // 400))
        )

    our_seconds = [train()]
    while (our_kl := float(compute_lens_kl(model, held_out, lenses[-1])[:, peer.layers].mean())) > target_kl:
        tokens *= 2
        our_seconds = [train()]
    for _ in range(ROUND_COUNT - 1):
        peer_seconds.append(peer.train())
        our_seconds.append(train())
    name = f"{ADAM_STEPS} Adam steps from the identity, KL {target_kl:.2f}"
    name += f"; ours {our_kl:.2f} on {tokens:,} tokens"
    save_results("peers", [build_comparison_row("Tuned lens", name, "1", our_seconds, peer_seconds)])
