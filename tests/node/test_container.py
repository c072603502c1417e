import os

from ezpz.node.container import clear_dead_locks


def test_a_compile_lock_goes_unless_its_holder_lives(tmp_path):
    dead, alive = tmp_path / "one/lock", tmp_path / "other/lock"
    for lock in (dead, alive):
        lock.parent.mkdir()
    dead.touch()
    held = os.open(alive, os.O_CREAT | os.O_EXCL)  # As torch's FileBaton does.
    clear_dead_locks(tmp_path)
    os.close(held)
    assert alive.exists() and not dead.exists()
