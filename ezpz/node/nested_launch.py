"""Joins the nodes into one world when torchrun, Accelerate or DeepSpeed starts the ranks."""

from collections.abc import Mapping

from ezpz.control.messages import PrepareJob
from ezpz.node import hook, nested


def multinode_command(
    job: PrepareJob, node: int, command: list[str], env: Mapping[str, str | None]
) -> tuple[dict[str, str | None], list[str]]:
    """Return variables and a command with which the user's torchrun or its like spans all nodes."""
    assert job.nested
    name, options_at, _ = job.nested
    address, port = str(env["MASTER_ADDR"]), str(env["MASTER_PORT"])
    world = nested.RendezvousSettings(job.nodes, job.per_node, node, address, port)
    variables: dict[str, str | None] = {}
    if name == "torchrun" or options_at is None:
        defaults = nested.torchrun_variables(world)
        variables = {key: value for key, value in defaults.items() if env.get(key) is None}
    if name == nested.UNKNOWN_LAUNCHER:  # With these, trl would join the world before its ranks do.
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"))
    if options_at is None:  # A script calls the launcher, so the hook must add the options.
        return variables | {hook.WORLD_VARIABLE: " ".join(map(str, world))}, command
    more, words = nested.add_rendezvous_options(name, command[options_at:], world, env)
    return variables | more, [*command[:options_at], *words]
