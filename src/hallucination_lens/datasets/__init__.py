"""Questions and facts: public data sets, users' files, and their prompts."""

lazy from ..utils.paths import get_data_directory
lazy from .direct_templates import build_direct_templates
lazy from .loader import fetch, load_facts, load_questions, load_text
lazy from .templates import get_relation_names, get_templates

__all__ = [
    "build_direct_templates",
    "fetch",
    "get_data_directory",
    "get_relation_names",
    "get_templates",
    "load_facts",
    "load_questions",
    "load_text",
]
