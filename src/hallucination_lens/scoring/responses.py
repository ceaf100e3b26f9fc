"""Supplied responses: their cache ids, the text that is teacher-forced, and why one is skipped."""

from dataclasses import replace

from ..datasets.items import Question, assign_occurrence_indices
from ..datasets.readers import QuestionTable
from ..engine.reasoning import CLOSE_TAG, OPEN_TAG, ends_in_open_tag
from ..utils.hashing import compute_digest
from ..utils.table_reader import is_blank
lazy from ..engine.model import Model
lazy from ..engine.targets import encode_continuation

REASONING_COLUMN = "reasoning"


class AnsweredQuestion(Question):
    """A question with a supplied `response`. All responses to a question share its samples and its group."""

    response: str

    @property
    def question(self) -> Question:
        return Question(self.text, context=self.context)

    @property
    def id(self) -> str:
        return compute_digest(self.question.id, self.response, self.occurrence)

    @property
    def group(self) -> str:
        return self.question.group


def list_answered_questions(source: QuestionTable, is_reasoning: bool) -> list[Question]:
    """Return the questions of `source`. With `is_reasoning`, a response starts with its row's trace."""

    def build_response(question: Question) -> str:
        response, trace = question.response or "", question.extra.get(REASONING_COLUMN)
        if not (is_reasoning and response) or response.startswith(OPEN_TAG):
            return response
        if CLOSE_TAG in response:  # the answering model's prompt opened the trace
            return f"{OPEN_TAG}\n{response}"
        return f"{OPEN_TAG}\n{'' if is_blank(trace) else trace}\n{CLOSE_TAG}\n\n{response}"

    questions = (replace(question, response=build_response(question)) for question in source.questions)
    return assign_occurrence_indices([AnsweredQuestion(**vars(question)) for question in questions])


def build_continuation(model: Model, prompt: list[int], question: Question) -> str:
    """Return the response as the model would write it after `prompt`, which may have opened a trace."""
    response = question.response or ""
    if not ends_in_open_tag(model.tokenizer, prompt):
        return response
    if response.startswith(OPEN_TAG) or CLOSE_TAG in response:
        return response.removeprefix(OPEN_TAG).lstrip()
    return f"\n{CLOSE_TAG}\n\n{response}"


def find_skip_reason(model: Model, prompt: list[int], question: Question, sample_length: int) -> str | None:
    """Return why the response or the samples of `question` cannot run, as a sentence with no period."""
    if reason := model.get_prompt_error(prompt, sample_length):
        return f"The prompt {reason}"
    tokens = encode_continuation(model.tokenizer, prompt, build_continuation(model, prompt, question))[0]
    if not (tokens and (question.response or "").removeprefix(OPEN_TAG).strip()):
        return "The response is empty"
    if model.get_prompt_error(prompt, len(tokens)):
        return (
            f"The response has {len(tokens)} tokens and the prompt has {len(prompt)}, "
            f"but the model reads at most {model.context_length}"
        )
    return (reason := model.get_prompt_error(tokens)) and f"The response {reason}"
