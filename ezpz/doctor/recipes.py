"""Holds the fabric's trial afresh, and writes down its winner as a site file."""

import dataclasses
import os
import re
from collections.abc import Generator

from ezpz.cluster.sites import is_built_in, user_folder
from ezpz.cluster.sites.schema import ANY_PROVIDER, Detect, Fabric, Recipe
from ezpz.cluster.sites.writing import fabric_lines, table_lines
from ezpz.doctor import Check
from ezpz.launch.output.voice import say
from ezpz.launch.planning.fabric import TCP
from ezpz.launch.planning.prepare import Prepared
from ezpz.launch.planning.request import Proof
from ezpz.launch.proving.chooser import Chooser

REMEDY = "correct [fabric] in a site file of your own; see `ezpz site show`"
SITE_FILE = "site_file"


def try_recipes(prepared: Prepared) -> Generator[Check, None, Prepared]:
    """Return `prepared` with the winner chosen."""
    chooser = Chooser(prepared, say)
    result = chooser.hold_trial(prepared.plan(), from_the_top=True)
    choice, offer = chooser.choice_of(result), prepared.here.fabric
    for reason in result.reasons:
        yield Check("recipe", "warning", reason)
    if not result.recipe:
        yield Check("fabric", "warning", "untried, since the image has no torch")
        return prepared
    if not result.proof:
        yield Check("fabric", "error", "not even TCP passed the trial", "see the lines above")
    elif result.recipe == TCP:
        message = f"jobs will use TCP, not {offer.name or 'a fast network'}: {result.proof}"
        yield Check("fabric", "warning", message, REMEDY)
    else:
        network = offer.name or "no fast network that ezpz knows"
        yield Check("fabric", "ok", f"{network}, recipe {result.recipe}: {result.proof}")
    proof = result.proof if choice.candidate else None
    yield Check(SITE_FILE, "ok", site_file(prepared, result.recipe, proof))
    return prepared.choosing(choice)


def site_file(prepared: Prepared, winner: str, proof: Proof | None) -> str:
    """Return the recipes as they were tried, with the winner first."""
    site, offer = prepared.here.allocation.site, prepared.here.fabric
    recipes: list[Recipe] = []
    for recipe in (candidate.recipe for candidate in offer.candidates):
        if proof and recipe.name == winner:
            source = f"{recipe.source.rstrip('.')}. Passed `ezpz doctor`: {proof}".lstrip(". ")
            is_open = recipe.provider in ("", ANY_PROVIDER)
            is_fast = proof.provider not in (TCP, "unknown")
            provider = proof.provider if is_open and is_fast else recipe.provider
            proved = dataclasses.replace(recipe, source=source, has_run=True, provider=provider)
            recipes.insert(0, proved)
        else:
            recipes.append(recipe)
    fabric = dataclasses.replace(
        site.fabric if site else Fabric(), name=offer.name, recipes=recipes
    )

    if site and not is_built_in(site):
        lines = [f"# In {site.files[-1]}, in place of its [fabric] tables"]
    elif site:
        lines = [f"# Save as {user_folder(os.environ) / site.key}.toml"]
    else:
        first = prepared.layout.hosts[0]
        hosts = r"\d+".join(map(re.escape, re.split(r"\d+", first))) + "$"
        lines = [f"# Save as {user_folder(os.environ) / 'cluster.toml'}"]
        lines += table_lines("[detect]", Detect(host=hosts))
    return "\n".join([*lines, *fabric_lines(fabric)])
