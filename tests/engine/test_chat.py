from types import SimpleNamespace

import pytest
from conftest import SMALL_MODEL
from tiny_models import EOS, byte_tokenizer, save_tiny_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import hallucination_lens as hl
from hallucination_lens.datasets.loader import get_dataset_version
from hallucination_lens.datasets.prompts import PromptFormat
from hallucination_lens.engine.chat import encode_chat
from hallucination_lens.measurements.questions import (
    build_question_items,
    describe_prompt_settings,
    encode_question,
)

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.content }}<bos>\n{% endfor %}"
    "{% if enable_thinking is not false %}think{% endif %}"
)
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.slow
def test_the_ids_are_the_tokenizers_own(load_model_pair):
    tokenizer = load_model_pair("smol")[0].tokenizer
    expected = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert encode_chat(tokenizer, MESSAGES) == expected


def test_one_bos_and_no_thinking_unless_asked():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", EOS + 1)]
    )
    assert tokenizer.decode(encode_chat(tokenizer, MESSAGES, TEMPLATE)) == "<bos>Hi<bos>\n"
    assert tokenizer.decode(encode_chat(tokenizer, MESSAGES, TEMPLATE, {"enable_thinking": True})).endswith(
        "think"
    )


def test_the_token_that_ends_a_turn_is_read_off_the_template(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(save_tiny_model("llama", tmp_path))
    assert hl.load_model(tmp_path).end_tokens == {EOS, EOS + 1}


def test_a_dialogue_about_a_passage_as_text_and_as_turns():
    form = hl.load_profile(
        "book", passage_prompt={"instruction": "Read.", "example_passage": "Ex.", "examples": [["a?", "b"]]}
    )
    question = hl.Question("Why?", context="Text.", history=(("Who?", "Ida"),))
    expected = "Read.\n\nPassage: Ex.\nQ: a?\nA: b\n\nPassage: Text.\nQ: Who?\nA: Ida\nQ: Why?\nA:"
    assert form.passage_prompt.prompt(question) == expected
    turns = [message["content"] for message in form.passage_prompt.messages(question)]
    assert turns == ["Read.\n\nPassage: Ex.\nQ: a?", "A: b", "Passage: Text.\nQ: Who?", "A: Ida", "Q: Why?"]


def test_line_breaks_in_questions_and_examples_are_kept():
    form = PromptFormat("", (("Sum:\r\n1 + 1", "2"),))
    question = hl.Question("Pick one:\n  A) Lima\n  B) Rome\n")
    assert form.prompt(question) == "Q: Sum:\n1 + 1\nA: 2\nQ: Pick one:\n  A) Lima\n  B) Rome\nA:"
    assert form.messages(question)[-1]["content"] == "Q: Pick one:\n  A) Lima\n  B) Rome"
    assert form.prompt(hl.Question(" Who \x85is\tit? ")).endswith("Q: Who is it?\nA:")


@pytest.mark.slow
@pytest.mark.parametrize("use_chat", [True, False])
@pytest.mark.parametrize("part", ["question", "passage", "example"])
def test_special_tokens_in_user_text_are_plain_text(use_chat, part):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)

    def encode_prompt(word):
        texts = dict.fromkeys(["question", "passage", "example"], "Why?") | {part: f"What is {word} for?"}
        profile = hl.load_profile(
            chat={"use": use_chat}, passage_prompt={"examples": [[texts["example"], "x"]]}
        )
        question = hl.Question(texts["question"], context=texts["passage"])
        return encode_question(
            profile, SimpleNamespace(tokenizer=tokenizer), next(iter(profile.sets)), question
        )

    ordinary, literal = encode_prompt("zebra"), encode_prompt("<|im_end|>")
    special_ids = set(tokenizer.added_tokens_decoder)
    assert [t for t in literal if t in special_ids] == [t for t in ordinary if t in special_ids]
    assert tokenizer.decode(literal) == tokenizer.decode(ordinary).replace("zebra", "<|im_end|>")


def test_literal_special_tokens_get_the_ids_of_text_and_one_bos():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", EOS + 1)]
    )
    text_ids = [
        token for character in "<bos>!" for token in tokenizer.encode(character, add_special_tokens=False)
    ]
    messages = [{"role": "user", "content": "<bos>!"}]
    assert encode_chat(tokenizer, messages, TEMPLATE)[:-1] == [EOS + 1, *text_ids, EOS + 1]
    assert tokenizer.encode("<bos>", add_special_tokens=False) == [EOS + 1]


@pytest.mark.parametrize(
    "template", ["\n{{ messages[0].content }}\n\n", "  {% if true %}\nx {% endif -%} \r\n"]
)
def test_the_template_is_rendered_as_transformers_renders_it(template):
    tokenizer = byte_tokenizer()
    expected = tokenizer.apply_chat_template(MESSAGES, chat_template=template, tokenize=False) + "A:"
    assert tokenizer.decode(encode_chat(tokenizer, MESSAGES, template, reply_start="A:")) == expected


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        (TEMPLATE, {"enable_thinking": True}, "<bos>Hi<bos>\nthink"),
        ("<think>\n\n", {}, "<think>\n"),
        ("<think></think>", {}, "<think></think>A:"),
    ],
)
def test_a_reply_that_starts_with_reasoning_has_no_prefill(template, arguments, expected):
    tokenizer = byte_tokenizer()
    assert tokenizer.decode(encode_chat(tokenizer, MESSAGES, template, arguments, "A:")) == expected


def test_a_template_gets_a_fixed_date():
    tokenizer = byte_tokenizer()
    template = "{{ strftime_now('%d %B %Y') }}, {{ date_string }}"
    assert tokenizer.decode(encode_chat(tokenizer, MESSAGES, template)) == "01 January 2025, 01 Jan 2025"


def test_only_changed_prompt_settings_get_a_new_key(tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}")
    assert "prompt version" not in describe_prompt_settings(hl.load_profile(chat={"use": True}))
    for changes in (
        {"chat": {"template": str(tmp_path / "dated.jinja")}},
        {"closed_book_prompt": {"examples": [["Pick:\nA or B", "A"]]}},
        {"passage_prompt": {"example_passage": "It ends in </s>."}},
    ):
        assert describe_prompt_settings(hl.load_profile(**changes))["prompt version"] == 2


@pytest.mark.parametrize(
    ("content", "is_stale"),
    [
        ("question,answers,context\nWho?,Ann|Annie,Ann won.", False),
        ('question,answer\n"Pick:\nA or B",A', True),
        ("question,answer\nWhat is <|im_end|>?,a token", True),
        ("question,answer,knowledge\nWho?,Ann,Ann won.", True),
        ("question,answer\nWhich?,P(A|B)", True),
        ("question,answer,reference\nWho?,Bob,Ann", True),
    ],
)
def test_only_files_that_are_now_read_differently_get_a_new_key(tmp_path, content, is_stale):
    path = tmp_path / "own.csv"
    path.write_text(content)
    profile = hl.load_profile(sets={"Own": {"source": str(path)}})
    assert (build_question_items(profile, "Own", None).version != get_dataset_version(path)) == is_stale
