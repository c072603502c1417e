"""Images in registries, and their names in the store."""

import re

REMOTE = re.compile(r"(docker|oras|library)://(.+)")


def tag_for(source: str) -> str:
    """Return a name for the store that no other registry's or project's image gets."""
    match = re.fullmatch(r"(?:\w+://)?(.*?)(?:[:@]([^/]*))?", source, re.DOTALL)
    assert match
    parts = (match[1], match[2] or "latest")
    return ":".join(
        re.sub(r"[^\w.-]", "_", part, flags=re.ASCII)[-99:].lstrip("_.-") for part in parts
    )
