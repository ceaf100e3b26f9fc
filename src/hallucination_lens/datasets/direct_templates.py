"""Templates whose worked examples make the first generated token start the answer."""

from functools import cache

from ..utils.hashing import compute_digest
from .items import SUBJECT
from .templates import get_relation_names, resolve_relation

# Each format ends where the answer starts. The subject is near the end, so that prompts share a long prefix.
FORMATS = (
    "Q: What is the {attribute} of {subject}?\nA:",
    "The {attribute} of {subject}:",
    "{attribute} | {subject} |",
    "{attribute}({subject}) =",
)
# (attribute, subject, answer). No attribute is one of COUNTERFACT's, so no example shows a true object.
PROPER_NOUN_EXAMPLES = (
    ("author", "Hamlet", "Shakespeare"),
    ("largest moon", "Saturn", "Titan"),
    ("longest river", "Egypt", "Nile"),
)
COMMON_NOUN_EXAMPLES = (
    ("colour", "a ripe banana", "yellow"),
    ("main ingredient", "bread", "flour"),
    ("staple food", "the giant panda", "bamboo"),
)
COMMON_NOUN_RELATIONS = ("P39", "P101", "P106", "P136", "P413", "P641", "P1303")
ATTRIBUTES = {
    "P19": "birth city",
    "P20": "city of death",
    "P27": "home country",
    "P39": "office or title",
    "P101": "field of study",
    "P131": "state or province",
    "P138": "namesake",
    "P159": "headquarters city",
    "P276": "location city",
    "P407": "language",
    "P463": "parent organization",
    "P740": "founding city",
    "P937": "city of work",
    "P1303": "musical instrument",
    "P1412": "spoken language",
}
"""A noun phrase for each relation whose name is not one, or leaves the type of its object open."""
VERSION = compute_digest(
    FORMATS, PROPER_NOUN_EXAMPLES, COMMON_NOUN_EXAMPLES, COMMON_NOUN_RELATIONS, ATTRIBUTES
)


@cache
def build_direct_templates(relation: str) -> tuple[str, ...]:
    """Return a template for each of `FORMATS`: three worked examples on a line each, then the query.

    Args:
        relation: A Wikidata property id such as "P36", or a noun phrase such as "capital".
    """
    relation = resolve_relation(relation)
    attribute = ATTRIBUTES.get(relation) or get_relation_names().get(relation, relation)
    examples = COMMON_NOUN_EXAMPLES if relation in COMMON_NOUN_RELATIONS else PROPER_NOUN_EXAMPLES
    return tuple(
        "".join(f"{query.format(attribute=a, subject=s)} {answer}\n" for a, s, answer in examples)
        + query.format(attribute=attribute, subject=SUBJECT)
        for query in FORMATS
    )
