"""A real `mlflow server` on loopback or on a node of the test cluster."""

import contextlib
import os
import signal
import subprocess

from ranks import free_port
from support import BIN, need, run, wait_for

SERVER = BIN.parent / "mlflow/bin/mlflow"


@contextlib.contextmanager
def mlflow_server(folder, host="127.0.0.1", on_node=()):
    need(SERVER.exists(), "the MLflow server that ci/test installs")
    port = free_port()
    argv = [*on_node, SERVER, "server", f"--host={host}", f"--port={port}", "--workers=1"]
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(
        [*argv, "--backend-store-uri=sqlite:///db"], cwd=folder, env=env, process_group=0
    )

    def is_up():
        assert process.poll() is None
        ask = f"from urllib.request import urlopen; urlopen('{process.uri}/health')"
        return run(*on_node, BIN / "python", "-c", ask, status=None).returncode == 0

    process.uri = f"http://{host}:{port}"
    try:
        wait_for(is_up, 180)
        yield process
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
