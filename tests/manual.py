"""Reads the manual's fenced blocks. Indented blocks are synopses, which no test runs."""

import re
from typing import NamedTuple

from support import ROOT

PAGES = {page.stem: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md")))}


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name that the block's first line gives it."""
        match = re.match(r"# (\S+\.(?:py|toml|txt))\n", self.text)
        return match and match[1]


def blocks(page):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    return [Block(*parts) for parts in found]


def is_shown_in(output, line):
    """Whether the output has that line of the manual, apart from its numbers, hosts and paths."""
    words = (
        r"\S.*?" if re.search(r"[\d/]|HOST", word) else re.escape(word) for word in line.split()
    )
    return bool(re.search(r"\s+".join(words), output))
