"""A recording's prompt is its tags, as `[tag, tag]`, and below them a line to follow, such as lyrics or chords."""

import re
from typing import Any

from .reading import text_of


def with_tags(line: str, tags: Any) -> str:
    """`tags` is a list, or one text with commas."""
    given = tags if isinstance(tags, list) else [tags]
    texts = (text_of(tag, "tags").strip().strip("[]") for tag in given if tag is not None)
    listed = [tag.strip() for text in texts for tag in text.split(",") if tag.strip()]
    heading = f"[{', '.join(listed)}]" if listed else ""
    return "\n".join(filter(None, [heading, text_of(line, "text")]))


def split_tags(prompt: str) -> tuple[list[str], str]:
    """The tags, and the line."""
    parts = re.fullmatch(r"\[([^\n]*)\](?:\n(.*))?", prompt, re.DOTALL)
    return (parts[1].split(", "), parts[2] or "") if parts else ([], prompt)
