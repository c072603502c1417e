"""Writes the generated files, or with --check fails if one is out of date."""

import sys
from pathlib import Path

import commands
import recipes

for name, text in (*recipes.files(), ("docs/reference/cli.md", commands.page())):
    file = Path(name)
    if "--check" not in sys.argv:
        file.write_text(text)
    elif not file.exists() or file.read_text() != text:
        sys.exit(f"{name} is out of date; run ci/generate")
