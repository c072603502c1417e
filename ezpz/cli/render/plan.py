"""What `--dry-run` prints."""

import shlex

from ezpz.common.output import escape_controls
from ezpz.launch.planning.plan import Plan


def print_plan(plan: Plan) -> None:
    facts = plan.describe()
    rows = [("layout", plan.summary)]
    if plan.nested:
        rows.append(("tasks", f"one {plan.nested.name} per node, with its rendezvous set"))
    if plan.binding:
        rows.append(("cpu-bind", plan.binding.text))
    if container := plan.container:
        image = container.image
        digest = f" (sha256:{image.sha256[:12]})" if image.sha256 else ""
        rows.append(("image", image.name + digest))
        if container.staged_path:
            rows.append(("stage", f"{facts['image']['path']} to {container.name}"))
        rows.append(("container", shlex.join(facts["container_argv"])))
    if plan.about_binds:
        rows.append(("binds", plan.about_binds))
    fabric = plan.fabric
    if fabric.proof:
        rows.append(("fabric", f"recipe {fabric.recipe}: {fabric.proof}"))
    elif fabric.name and fabric.recipe:
        rows.append(("fabric", f"recipe {fabric.recipe} for {fabric.name}, not yet proved"))
    elif fabric.name:
        rows.append(("fabric", f"{fabric.name}, as your modules set it up"))
    rows.append(("launcher", shlex.join(facts["argv"])))
    rows += [("env", f"{k}={shlex.quote(v)}") for k, v in facts["env"].items()]
    if plan.unset:
        rows.append(("unset", " ".join(plan.unset)))
    rows += [("note", note) for note in plan.notes]
    for label, text in rows:
        print(f"{label:<10} {escape_controls(text)}")
