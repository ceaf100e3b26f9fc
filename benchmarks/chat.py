"""Compare the accuracy of greedy answers under the book's plain prompt and under the chat template."""

from timing import MAIN_MODEL, PROFILE, SMALL_MODEL, load_pinned_model, save_results

import hallucination_lens as hl
from hallucination_lens.measurements.questions import build_question_items, encode_question
from hallucination_lens.stats import Bootstrap


def benchmark_chat():
    questions = build_question_items(PROFILE, "TriviaQA", None).ordered[:200]
    bootstrap = Bootstrap(range(200))
    for model in map(load_pinned_model, (SMALL_MODEL, MAIN_MODEL)):
        accuracies = []
        for profile in (PROFILE, hl.load_profile("book", chat={"use": True})):
            prompts = [encode_question(profile, model, "TriviaQA", question) for question in questions]
            pairs = zip(hl.generate(model, prompts, hl.Sampling(samples=0)), questions, strict=True)
            accuracies.append(
                100
                * bootstrap.mean(
                    [
                        hl.is_correct(generation.answer.text, question.answers, "rouge_l")
                        for generation, question in pairs
                    ]
                )
            )
        row = {
            "Plain prompt": accuracies[0],
            "Chat template": accuracies[1],
            "Difference": accuracies[1] - accuracies[0],
        }
        save_results(
            "chat",
            [
                {"Model": model.name.split("/")[-1]}
                | {name: format(estimate) for name, estimate in row.items()}
            ],
            record_hardware=False,
        )
