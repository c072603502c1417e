import os
from pathlib import Path

from ezpz.common.files import (
    make_private_folder,
    usable_user_folder,
    usual_user_folder,
    work_folder,
)


def test_work_folders_of_the_dead_are_swept_and_those_in_use_are_not(tmp_path):
    with work_folder("runs", parent=tmp_path) as in_use:
        (left := in_use.with_name("left-by-kill")).mkdir()
        with work_folder("runs", parent=tmp_path):
            assert in_use.exists() and not left.exists()
    assert not in_use.exists()


def test_a_work_folder_goes_though_a_task_writes_to_it_at_the_last_moment(tmp_path, monkeypatch):
    late_files, rmdir = ["events", "1.out"], os.rmdir

    def write_then_rmdir(path, **options):
        if late_files:
            Path(path, late_files.pop()).touch()
        rmdir(path, **options)

    with work_folder("runs", parent=tmp_path) as folder:
        monkeypatch.setattr(os, "rmdir", write_then_rmdir)
    assert not folder.exists() and not late_files


def test_a_name_that_someone_else_took_leads_to_another_private_folder(tmp_path):
    usual_user_folder(tmp_path).symlink_to(tmp_path)
    folder = make_private_folder(tmp_path)
    assert folder == usable_user_folder(tmp_path) == tmp_path / f"ezpz-{os.getuid()}-1"
    assert folder.stat().st_mode & 0o777 == 0o700
