"""The reference of the command line, from the commands' own help."""

from collections.abc import Iterator
from typing import Any

import typer

from ezpz.cli import make_full_app

HEAD = """# Commands

<!-- Written by ci/generate from the commands' help; do not edit. -->

`ezpz COMMAND --help` prints the same. A malformed option exits with 2.
"""


def leaves(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if children := getattr(command, "commands", None):
        for word, child in children.items():
            yield from leaves(child, f"{name} {word}")
    else:
        yield name, command


def rows(command: Any) -> list[str]:
    found = []
    for parameter in (p for p in command.params if not p.hidden):
        words = [", ".join(word for word in parameter.opts if word.startswith("-"))]
        words += [parameter.metavar or ""] * (not getattr(parameter, "is_flag", False))
        default = f" Default: {parameter.default}." if parameter.default else ""
        variable = f" Also `{parameter.envvar}`." if parameter.envvar else ""
        cells = [f"`{' '.join(words).strip()}`", f"{parameter.help or ''}{default}{variable}"]
        found.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return found


def page() -> str:
    parts, seen = [HEAD], {}
    for name, command in leaves(typer.main.get_command(make_full_app()), "ezpz"):
        if command.hidden:
            continue
        example = command.epilog.removeprefix("Example: ")
        parts += [f"## `{name}`\n", f"{command.help}\n", f"    {example}\n"]
        if (table := "\n".join(rows(command))).count("\n") > 5 and table in seen:
            parts.append(f"It takes the options of `{seen[table]}`.\n")
        elif table:
            parts.append(f"| Option | Meaning |\n|---|---|\n{table}\n")
            seen[table] = name
    return "\n".join(parts)
