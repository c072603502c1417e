import os
import shutil
import sys
from pathlib import Path

import pytest

from ezpz.control.messages import SaveKernelCache
from ezpz.node import kernel_cache

LIBRARY = Path(sys.executable).resolve().read_bytes()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def run_job(files, image="image", most_bytes=1 << 30):
    folder = kernel_cache.kernel_cache_folder("node", image)
    saver = kernel_cache.KernelCacheSaver(
        SaveKernelCache(f"store/kernels/{image}-", most_bytes), folder
    )
    write(folder, files)
    Path("store").mkdir(exist_ok=True)
    saver.finish()
    return Path(f"store/kernels/{image}-{kernel_cache.kernel_cache_key(folder)}.tar")


@pytest.mark.skipif(sys.platform != "linux", reason="needs an ELF file")
def test_only_finished_kernels_come_along_and_no_lock():
    whole = {"inductor/ab/whole.so": LIBRARY, "triton/KEY/add.cubin": b"code"}
    unfinished = {
        "inductor/ab/half.so": LIBRARY[:-100],
        "inductor/ab/.12.34.tmp": b"x",
        "inductor/locks/ab.lock": b"x",
        "triton/KEY/lock": b"x",
        "triton/KEY/tmp.pid_1_x/add.ptx": b"x",
        "extensions/mine/lock": b"x",
    }
    pack = run_job(whole | unfinished)
    shutil.rmtree("node")
    _, folder, held, _ = kernel_cache.kernel_cache_status("node", "image", 0)
    assert held == "" and pack.stat().st_mode & 0o077 == 0
    Path(folder).mkdir(parents=True)
    assert (
        kernel_cache.unpack_kernel_archive(
            shutil.copy(pack, folder), kernel_cache.kernel_archive_size_mtime(pack)
        )
        == ""
    )
    files = (file for file in Path(folder).glob("*/**/*") if file.is_file())
    assert {str(file.relative_to(folder)): file.read_bytes() for file in files} == whole
    assert kernel_cache.kernel_cache_status("node", "image", 0)[
        2
    ] == kernel_cache.kernel_archive_size_mtime(pack)


def test_a_job_that_compiles_nothing_new_writes_nothing():
    assert not run_job({}).exists()
    os.utime(pack := run_job({"triton/a": b"1"}), (0, 0))
    assert run_job({}).stat().st_mtime == 0
    run_job({"triton/b": b"2"})
    assert pack.stat().st_mtime > 0
    pack.unlink()
    assert run_job({}).exists()


def test_the_limit_evicts_the_oldest_and_refuses_what_is_larger():
    old = run_job({"triton/a": bytes(30_000)}, "old", most_bytes=50_000)
    new = run_job({"triton/a": bytes(30_000)}, "new", most_bytes=50_000)
    huge = run_job({"triton/a": bytes(60_000)}, "huge", most_bytes=50_000)
    assert [pack.exists() for pack in (old, new, huge)] == [False, True, False]
    assert huge.with_suffix(kernel_cache.TOO_LARGE_SUFFIX).exists()


@pytest.mark.parametrize(
    ("change", "matters"),
    [
        ({"proc/cpuinfo": b"flags\t: sse2 avx512f\ncpu MHz\t: 2000\n"}, True),
        ({"proc/cpuinfo": b"flags\t: sse2\ncpu MHz\t: 3000\n"}, False),
        ({"sys/module/nvidia/version": b"580.1"}, True),
        ({"sys/bus/pci/devices/0/device": b"0x2330"}, True),
    ],
)
def test_another_cpu_gpu_or_driver_has_another_key(change, matters):
    root, gpu = Path("root"), "sys/bus/pci/devices/0"
    write(root, {"proc/cpuinfo": b"flags\t: sse2\ncpu MHz\t: 2000\n"})
    write(root, {f"{gpu}/class": b"0x030200", f"{gpu}/device": b"0x20b0"})
    before = kernel_cache.kernel_cache_key(Path("cache"), root)
    assert kernel_cache.kernel_cache_key(Path("elsewhere"), root) != before
    write(root, change)
    assert (kernel_cache.kernel_cache_key(Path("cache"), root) != before) == matters


def test_a_compile_lock_goes_unless_its_holder_lives():
    caches = kernel_cache.prepare_compiler_caches("node", "image", {"TRITON_CACHE_DIR": "mine"})
    assert "TRITON_CACHE_DIR" not in caches
    dead, alive = (Path(caches["TORCH_EXTENSIONS_DIR"], name, "lock") for name in ("a", "b"))
    for lock in (dead, alive):
        lock.parent.mkdir()
    dead.touch()
    held = os.open(alive, os.O_CREAT | os.O_EXCL)  # As torch's FileBaton does.
    kernel_cache.prepare_compiler_caches("node", "image", {})
    os.close(held)
    assert alive.exists() and not dead.exists()
