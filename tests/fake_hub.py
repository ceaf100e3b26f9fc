"""An offline Hugging Face cache, in which tiny random models have the names and revisions of real ones."""

import shutil

import torch
import transformers
from tiny_models import EOS, VOCABULARY, byte_tokenizer

import hallucination_lens as hl
from hallucination_lens.detectors.fitted import get_shipped_detector_directory
from hallucination_lens.runner.planning import list_auxiliary_models, list_language_models

UNPINNED_MODELS = ["HuggingFaceTB/SmolLM3-3B"]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}|{% endfor %}{{ enable_thinking }}"
VISIBLE_TOKEN_COUNT = 94  # the first ids are "!" to "~"
_SIZES = dict(vocab_size=VOCABULARY, hidden_size=16, intermediate_size=16, num_attention_heads=2)


def build_language_model():
    """Return a Llama with gpt2's 12 layers. It alternates characters and EOS, so answers are short."""
    config = transformers.LlamaConfig(
        **_SIZES, num_hidden_layers=12, max_position_embeddings=4096, eos_token_id=EOS, bos_token_id=EOS + 1
    )
    network = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        is_visible = torch.arange(VOCABULARY) < VISIBLE_TOKEN_COUNT
        network.model.embed_tokens.weight[:, 0] = torch.where(is_visible, 1, -1)
        network.lm_head.weight[is_visible, 0] = -2
        network.lm_head.weight[EOS, 0] = 2
    return network


def build_encoder():
    """Return a BERT that serves as the sentence encoder, the entailment model and the BERTScore model."""
    labels = dict(id2label={0: "neutral", 1: "entailment"}, label2id={"neutral": 0, "entailment": 1})
    config = transformers.BertConfig(**_SIZES, num_hidden_layers=9, **labels, pad_token_id=EOS)
    return transformers.BertForSequenceClassification(config)


def save_narrow_detectors(directory):
    """Copy the shipped detectors with their settings, and with weights cut to the tiny model's width."""
    for path in get_shipped_detector_directory().glob("*.json"):
        detector = hl.FittedDetector.load(path)
        for group, reduction in detector.stack.reductions.items():
            del reduction.weights[_SIZES["hidden_size"] * len(group.split()[1:]) :]
        detector.save(directory / path.name)


def save_fake_hub(directory):
    """Save a tiny model for each model of the book profile, and for each of `UNPINNED_MODELS`."""
    torch.manual_seed(0)
    book, tokenizer = hl.load_profile("book"), byte_tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = CHAT_TEMPLATE, "<eos>"
    for network, names in [
        (build_language_model(), [*list_language_models(book), *UNPINNED_MODELS]),
        (build_encoder(), list_auxiliary_models(book)),
    ]:
        source = directory / network.config.model_type
        network.save_pretrained(source)
        tokenizer.save_pretrained(source)
        for name in names:
            revision = book.pins[name].revision if name in book.pins else "0" * 40
            repository = directory / f"models--{name.replace('/', '--')}"
            shutil.copytree(source, repository / "snapshots" / revision)
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(revision)
    save_narrow_detectors(directory / "detectors")
    return directory
