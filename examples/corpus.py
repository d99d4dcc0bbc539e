"""The text on which the character models train."""

from pathlib import Path
from pydoc_data.topics import topics


def read(path: str | None) -> str:
    """A file, or else Python's own help topics.

    Those share passages, which would leak into a held-out part, so each paragraph comes once.
    """
    if path:
        return Path(path).read_text("utf-8")
    paragraphs = (part.strip("\n") for topic in topics.values() for part in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))
