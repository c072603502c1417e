"""Real launches on this machine that run their ranks more than once."""

import os
import signal
from pathlib import Path

import pytest
from support import EZPZ, ezpz, heavy, started, wait_for, written

pytestmark = pytest.mark.slow

AT_ONCE = {"EZPZ_RETRY_DELAY": "0.01"}
KEEPS_STATE = "echo state >$EZPZ_MEMORY_DIR/$RANK; echo $EZPZ_MEMORY_DIR >folder$RANK"


def test_the_memory_folder_lasts_as_long_as_the_launch():
    script = """cd $EZPZ_MEMORY_DIR; echo $TORCHELASTIC_RESTART_COUNT >>tries
        echo $PWD $(stat -c %a .) $(cat tries); exit 3"""
    result = ezpz("launch", "--retries", 1, "sh", "-c", script, env=AT_ONCE, status=3)
    folder = result.stdout.split()[0]
    assert result.stdout == f"{folder} 700 0\n{folder} 700 0 1\n"
    assert folder.startswith("/dev/shm/") and not Path(folder).exists()
    script = "echo ${EZPZ_MEMORY_DIR-unset}"
    assert ezpz("launch", "sh", "-c", script, env={"EZPZ_MEMORY_DIR": "/x"}).stdout == "unset\n"


@pytest.mark.parametrize("number", [heavy(signal.SIGTERM), signal.SIGKILL])
def test_the_memory_folder_goes_when_ezpz_is_ended(number):
    line = [EZPZ, "launch", "-np", 2, "--retries", 1, "sh", "-c", f"{KEEPS_STATE}; exec sleep 600"]
    with started(*line) as job:
        folder = Path(written("folder0", "folder1")[0])
        assert sorted(os.listdir(folder)) == ["0", "1"]  # noqa: PTH208
        job.send_signal(number)
        wait_for(lambda: not folder.exists(), 60)


def test_after_a_failure_only_ranks_that_can_save_alone_get_a_grace():
    script = """trap 'touch saved$RANK; exit' TERM
        [ $RANK = 1 ] && touch $EZPZ_NOTES/resumable-1; touch up$RANK
        [ $RANK = 0 ] && { until [ -e up1 -a -e up2 ]; do sleep 0.02; done; exit 3; }
        sleep 600 & wait"""
    assert "rank 0 on" in ezpz("launch", "-np", 3, "sh", "-c", script, status=3).stderr
    assert [file.name for file in Path().glob("saved*")] == ["saved2"]
