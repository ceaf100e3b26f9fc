"""A tiny Llama that is fine-tuned to give fixed replies, for tests of reasoning and answer styles."""

import torch
import transformers
from tiny_models import EOS, VOCABULARY, byte_tokenizer

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content }}|{% endfor %}"
    "{% if enable_thinking %}T{% else %}N{% endif %}"
)
REPLY_BY_PROMPT = {
    "Peru?|T": "<think>\nHm.\nOk.\n</think>\n\nLima\nYes.<eos>",
    "Chad?|T": "<think>\nUm<eos>",
    "Mali?|T<think>\n": "So.\n</think>Bamako\nYes.<eos>",
    "Peru?|N": "It is Lima.\nA city.<eos>",
}


def save_scripted_model(directory):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = CHAT_TEMPLATE, "<eos>"
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=4096, vocab_size=VOCABULARY, eos_token_id=EOS, bos_token_id=EOS + 1
    )
    network = transformers.LlamaForCausalLM(config)
    batch = tokenizer(list(map("".join, REPLY_BY_PROMPT.items())), padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    with torch.enable_grad():
        for _ in range(120):
            optimizer.zero_grad()
            network(batch["input_ids"], labels=labels).loss.backward()
            optimizer.step()
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
