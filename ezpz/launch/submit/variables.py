"""The submitter's variables, which every job of a run gets. No secret among them is stored."""

import base64
import json
import os
import re
from collections.abc import Mapping

from ezpz.cluster.schedulers.base import without_this_job
from ezpz.cluster.secrecy import hide_variables
from ezpz.cluster.secret_names import secrecy_of
from ezpz.common.files import private_write
from ezpz.common.text import read_json
from ezpz.launch.submit.submitted import Submitted

_FILE = "variables.json"
# These lead to a login's agents and tickets, or to the scheduler as one machine reaches it.
_OF_A_LOGIN = re.compile(
    r"SSH_.*|XDG_(RUNTIME_DIR|SESSION_.*)|DBUS_.*|DISPLAY|KRB5CCNAME|X509_USER_PROXY|HOST(NAME)?"
    r"|PBS_.*|SLURM_CONF\w*"
)


def store_variables(run: Submitted, env: Mapping[str, str]) -> None:
    own = {k: v for k, v in without_this_job(env).items() if not _OF_A_LOGIN.fullmatch(k)}
    hidden = hide_variables(own, env)
    # A doubtful one, such as a webhook's address, can as well come from the shell.
    doubtful = {k for k, v in own.items() if secrecy_of(k) and len(v) >= 20 and v[:1] != "/"}
    kept = {k: v if hidden[k] == v and k not in doubtful else None for k, v in own.items()}
    with private_write(run.folder / _FILE) as partial:
        partial.write_text(json.dumps(kept))


def submitted_variables(run: Submitted, present: Mapping[str, str]) -> dict[str, str]:
    """Return them, with the `present` values of the secrets. A run of format 1 stored none."""
    if not (run.folder / _FILE).exists():
        return dict(present)
    stored = read_json(run.folder / _FILE)
    env = {k: v for k, v in present.items() if k in stored or _OF_A_LOGIN.fullmatch(k)}
    return env | {name: value for name, value in stored.items() if value is not None}


def secret_names(run: Submitted) -> list[str]:
    """Return the submitter's variables whose values were not stored."""
    stored = read_json(run.folder / _FILE) if (run.folder / _FILE).exists() else {}
    return [name for name, value in stored.items() if value is None]


def exported_variables(run: Submitted, env: Mapping[str, str]) -> dict[str, str]:
    """Return the values for the run's `-x` options that its script does not hold."""
    variables = {name: env.get(name, "") for name in run.facts.get("variables", ())}
    for name in run.facts.get("encoded", ()):  # A stored script that decodes them.
        variables[name] = base64.b64encode(os.fsencode(variables[name])).decode()
    return variables
