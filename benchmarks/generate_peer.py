"""`transformers.generate`, optimised for a greedy answer, samples and their embeddings."""

from copy import deepcopy

import torch
import transformers

import hallucination_lens as hl


def load_plain_network(model):
    network = transformers.AutoModelForCausalLM.from_pretrained(
        model.name, revision=model.revision, dtype=model.dtype
    )
    # With `requires_grad=False`, torch selects a much slower kernel for the batched output layer.
    return network.to(model.device)


class GeneratePeer:
    """Sorts prompts by length, captures one layer, stops on token ids, and makes one call per batch."""

    def __init__(self, model, network=None, stops=True):
        self.network, self.tokenizer = network or load_plain_network(model), deepcopy(model.tokenizer)
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.eos_token
        texts = [model.decode_token(token) for token in range(model.config.vocab_size)]
        is_stop = ["\n" in text or token in model.end_tokens for token, text in enumerate(texts)]
        self.is_stop = torch.tensor(is_stop, device=model.device) & stops
        if not stops:
            self.network.generation_config.eos_token_id = None
        self.is_visible = torch.tensor([bool(text.strip()) for text in texts], device=model.device)
        self.states = []
        block = self.network.base_model.layers[(model.layers + 1) // 2]
        block.register_forward_pre_hook(lambda module, inputs: self.states.append(inputs[0][:, -1].clone()))

    def _prefill(self, batch, copy_count):
        """Return the prompts' KV cache, computed once and repeated `copy_count` times."""
        ids, mask = batch.input_ids[:, :-1], batch.attention_mask[:, :-1]
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        cache = self.network.base_model(ids, attention_mask=mask, position_ids=positions).past_key_values
        cache.batch_repeat_interleave(copy_count)
        return cache

    def _find_stops(self, tokens):
        """Return a mask [row, step] of the stop tokens that follow a visible character, as in our engine."""
        visible = self.is_visible[tokens]
        return self.is_stop[tokens] & (visible.cumsum(dim=1) > visible)

    @torch.inference_mode()
    def _generate_batch(self, prompts, sampling, share_prompt):
        batch = self.tokenizer(prompts, padding=True, return_tensors="pt").to(self.network.device)
        copy_count, start = sampling.samples + 1, batch.input_ids.shape[1]

        def force_first_greedy(ids, scores):
            greedy_scores = scores[::copy_count]
            scores[::copy_count] = greedy_scores.masked_fill(
                greedy_scores < greedy_scores.amax(dim=1, keepdim=True), -torch.inf
            )
            return scores

        sampling_options = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
        }
        sampling_options |= {"do_sample": True, "logits_processor": [force_first_greedy]}
        cache = self._prefill(batch, copy_count) if share_prompt else None
        self.states.clear()
        output = self.network.generate(
            **{name: values.repeat_interleave(copy_count, dim=0) for name, values in batch.items()},
            **(sampling_options if sampling.samples else {"do_sample": False}),
            past_key_values=cache,
            max_new_tokens=sampling.max_new_tokens,
            stopping_criteria=[lambda ids, scores: self._find_stops(ids[:, start:])[:, -1]],
            pad_token_id=self.tokenizer.pad_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[:, start:]
        steps = zip(output.logits, tokens.T, strict=True)
        log_probs = [
            logits.log_softmax(dim=-1).gather(1, step_tokens[:, None]) for logits, step_tokens in steps
        ]
        lengths = (self._find_stops(tokens).cumsum(dim=1) == 0).sum(dim=1).clamp(max=tokens.shape[1] - 1)
        embeddings = torch.stack(self.states, dim=1)[range(len(tokens)), lengths]
        return (
            tokens,
            log_probs,
            [hl.eigenscore(rows[1:]) for rows in embeddings.split(copy_count) if copy_count > 1],
        )

    def run(self, prompts, batch_size, settings=(hl.Sampling(),), share_prompt=False):
        ordered = sorted(prompts, key=len)
        for sampling in settings:
            for start in range(0, len(ordered), batch_size):
                self._generate_batch(ordered[start : start + batch_size], sampling, share_prompt)

    def run_continuous(self, prompts, batch_size, sampling=hl.Sampling()):
        """transformers' continuous batching, with 32 * `batch_size` tokens a pass and shared prefix pages.

        It returns no hidden states, so it skips the embeddings. It samples all eleven answers, and stops at
        an opening line break too.
        """
        config = transformers.GenerationConfig(
            do_sample=True,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=self.is_stop.nonzero()[:, 0].tolist(),
            pad_token_id=self.tokenizer.pad_token_id,
        )
        batching = transformers.ContinuousBatchingConfig(
            page_size=16, num_blocks=1024, max_batch_tokens=32 * batch_size, return_logprobs=True
        )
        inputs = [ids for ids in self.tokenizer(prompts).input_ids for _ in range(sampling.samples + 1)]
        outputs = self.network.generate_batch(inputs, config, batching, warmup=False)
        if sum(bool(output.generated_tokens) for output in outputs.values()) != len(inputs):
            raise RuntimeError("generate_batch did not answer every prompt.")
