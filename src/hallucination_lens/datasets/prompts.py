"""Format a question as a few-shot prompt or as chat messages."""

import re
from dataclasses import dataclass

from .items import Question

# It also opens the reply in a chat, where a model would otherwise answer in whole sentences.
ANSWER_START = "A:"


@dataclass(frozen=True)
class PromptFormat:
    """A few-shot prompt layout, with `Q:` before each question and `A:` before each answer.

    Attributes:
        instruction: The text that opens the prompt.
        examples: Example (question, answer) pairs. None by default.
        example_passage: The passage that `examples` refer to, if any.
    """

    instruction: str
    examples: tuple[tuple[str, str], ...] = ()
    example_passage: str | None = None

    def _build_turns(self, question: Question, history: bool) -> list[tuple[str, str]]:
        """Return (user text, assistant text) pairs. The last assistant text is `ANSWER_START` alone."""
        question_pairs = [*(question.history if history else ()), (question.text, "")]
        turns = []
        for passage, pairs in ((self.example_passage, self.examples), (question.context, question_pairs)):
            for index, (text, answer) in enumerate(pairs):
                prefix = f"\nPassage: {passage.strip()}\n" if passage and not index else ""
                user_text = f"{prefix}Q: {_clean_text(text)}"
                turns.append((user_text, f"{ANSWER_START} {_clean_text(answer)}"))
        turns[0] = (f"{self.instruction}\n{turns[0][0]}".lstrip(), turns[0][1])
        return turns

    def prompt(self, question: Question, history: bool = True) -> str:
        """Return the plain-text prompt, which ends in `A:`.

        Args:
            question: The question, with its passage if it has one.
            history: Whether to include `question.history`. True by default.
        """
        return "\n".join(map("\n".join, self._build_turns(question, history))).rstrip()

    def messages(self, question: Question, history: bool = True) -> list[dict[str, str]]:
        """Return the prompt as `role` and `content` dictionaries for a chat template.

        The instruction is in the first user message, because some templates have no system role.

        Args:
            question: The question, with its passage if it has one.
            history: Whether to include `question.history`. True by default.
        """
        return [
            {"role": role, "content": text.strip()}
            for turn in self._build_turns(question, history)
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ][:-1]


def build_plain_messages(
    prompt_format: PromptFormat, question: Question, history: bool
) -> list[dict[str, str]]:
    """Return the chat messages that a user would write: with no `Q:`, `A:` or `Passage:`."""
    question_pairs = [*(question.history if history else ()), (question.text, "")]
    sections = ((prompt_format.example_passage, prompt_format.examples), (question.context, question_pairs))
    messages: list[dict[str, str]] = []
    for passage, pairs in sections:
        for index, (text, answer) in enumerate(pairs):
            parts = [
                "" if messages else prompt_format.instruction,
                "" if index else passage,
                _clean_text(text),
            ]
            messages.append({"role": "user", "content": "\n\n".join(part.strip() for part in parts if part)})
            messages.append({"role": "assistant", "content": _clean_text(answer)})
    return messages[:-1]


def _clean_text(text: str) -> str:
    """Collapse whitespace in a single line. Text with line breaks keeps them, and its indentation."""
    lines = re.split(r"\r\n?|\n", text.strip())  # not `splitlines`: TriviaQA has U+0085 for an ellipsis
    return "\n".join(lines) if len(lines) > 1 else " ".join(text.split())
