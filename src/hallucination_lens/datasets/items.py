"""Questions and facts, and their stable ids."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..utils.hashing import compute_digest

SUBJECT = "{subject}"


@dataclass(frozen=True)
class Question:
    """A question, closed-book or about a passage.

    Attributes:
        text: The question.
        answers: Accepted answers. The first is the main one, where the source has one.
        context: The passage, if there is one.
        history: A dialogue's earlier questions, each with its true answer.
        occurrence: The number of earlier questions with the same text and passage.
        incorrect_answers: Known wrong answers, as in TruthfulQA.
        extra: The other columns of a user's file.
        response: An answer that a model already gave. It is not part of `id`.
    """

    text: str
    answers: tuple[str, ...] = ()
    context: str | None = None
    history: tuple[tuple[str, str], ...] = ()
    occurrence: int = 0
    incorrect_answers: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False)
    response: str | None = None

    @property
    def id(self) -> str:
        """A digest of the passage, the question and the occurrence."""
        return compute_digest(self.context, self.text, self.occurrence)

    @property
    def group(self) -> str:
        """An id shared by all questions about one passage."""
        return compute_digest(self.context) if self.context else self.id


@dataclass(frozen=True)
class Fact:
    """A triple such as (Canada, P36, Ottawa), with several ways to ask for its target.

    Attributes:
        subject: The entity that the fact describes.
        relation: A Wikidata property id, or a name.
        target: The true object.
        templates: Prompts that contain `{subject}` and end just before the target.
        popularity: Yearly views of the subject's Wikipedia page, if known.
        occurrence: The number of earlier facts with the same triple.
    """

    subject: str
    relation: str
    target: str
    templates: tuple[str, ...] = ()
    popularity: float | None = None
    occurrence: int = 0

    @property
    def id(self) -> str:
        """A digest of the triple and the occurrence."""
        return compute_digest(self.subject, self.relation, self.target, self.occurrence)

    @property
    def prompts(self) -> tuple[str, ...]:
        """The templates with the subject filled in."""
        return tuple(template.replace(SUBJECT, self.subject) for template in self.templates)


def assign_occurrence_indices[Item: (Question, Fact)](items: Iterable[Item]) -> list[Item]:
    """Return `items` with `occurrence` counting the duplicates of each, so that every id is unique."""
    counts: Counter[str] = Counter()
    indexed_items = []
    for item in items:
        base_id = (replace(item, occurrence=0) if item.occurrence else item).id
        occurrence = counts[base_id]
        indexed_items.append(item if item.occurrence == occurrence else replace(item, occurrence=occurrence))
        counts[base_id] += 1
    return indexed_items
