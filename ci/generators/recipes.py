"""Each vendor's Dockerfile and definition file, from the steps that `ezpz image build` runs."""

import shlex
from collections.abc import Iterator

from ezpz.images.recipe import ImageRecipe, known_vendors, load_recipe

HEADER = """\
# ezpz:{vendor}, with torch {torch}. Written by ci/generate from envs/{vendor}.toml; do not edit.
# `ezpz image build {vendor}` runs the same steps. Without ezpz, from the top of a checkout:
#   {command}
"""
COPIES = [
    ("containers", "/mnt"),
    ("ezpz", "/mnt/addition/ezpz/ezpz"),
    ("containers", "/mnt/addition/ezpz/ezpz/containers"),
    ("envs", "/mnt/addition/ezpz/ezpz/envs"),
]
VARIABLES = "PATH=/env/bin:/venv/bin:$PATH VIRTUAL_ENV=/venv"


def steps(recipe: ImageRecipe) -> list[str]:
    first = [f"sh /mnt/recipe.sh {shlex.join(step)}" for step in recipe.base_setup_steps]
    return [
        *first,
        *(f"sh /mnt/standalone.sh {s} {recipe.vendor}" for s in ("packages", "runtime")),
    ]


def dockerfile(recipe: ImageRecipe) -> list[str]:
    command = f"docker build -f containers/{recipe.vendor}.Dockerfile -t ezpz:{recipe.vendor} ."
    return [
        HEADER.format(command=command, **recipe._asdict()),
        f"ARG BASE={recipe.base}",
        "FROM $BASE",
        *(f"COPY {source} {target}" for source, target in COPIES),
        *(f"RUN {step}" for step in steps(recipe)),
        f"ENV {VARIABLES}",
        'CMD ["python3"]',
    ]


def definition(recipe: ImageRecipe) -> list[str]:
    command = f"apptainer build --fakeroot ezpz.sif containers/{recipe.vendor}.def"
    return [
        HEADER.format(command=command, **recipe._asdict()),
        "Bootstrap: {{ BOOTSTRAP }}",
        "From: {{ BASE }}",
        "\n%arguments",
        "    BOOTSTRAP=docker",
        f"    BASE={recipe.base}",
        "\n%files",
        *(f"    {source}/* {target}/" for source, target in COPIES),
        "\n%post",
        *(f"    {step}" for step in steps(recipe)),
        "\n%runscript",
        '    exec "${@:-python3}"',
    ]


def files() -> Iterator[tuple[str, str]]:
    for vendor in known_vendors():
        for suffix, lines in (("Dockerfile", dockerfile), ("def", definition)):
            yield f"containers/{vendor}.{suffix}", "\n".join(lines(load_recipe(vendor))) + "\n"
