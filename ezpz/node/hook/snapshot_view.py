"""Shows a Python program a submitted run's files as they were, and notes the ones that it writes.

It wraps the functions through which Python opens, lists, imports and replaces files. They behave
as ever unless the snapshot has the file and the user has edited it. Paths never change, so
`__file__` and all that is made from it still lead to the user's folder.

This is copied into the ranks' Pythons, so it needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import io
import os
import subprocess
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from os import lstat, stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from typing import Any

    from ezpz.node.hook.snapshot import Snapshot

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_MOST_REMEMBERED = 10_000
_os_open, _listdir = os.open, os.listdir


class _Wrapper:
    """Stands for a built-in function. Like one, it does not become a method in a class."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._replacement = original, replacement

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._replacement(self._original, *arguments, **options)

    def __reduce__(self) -> str:
        return self._original.__name__


class SnapshotView:
    """Makes this Python read the copies that `ezpz submit` took of files that were edited since."""

    def __init__(self, snapshot: Snapshot, is_quiet: bool = False) -> None:
        self._snapshot, self._is_quiet = snapshot, is_quiet
        self._folders: dict[str, set[str]] = {}  # The snapshot's names in each folder.
        for path in snapshot.files:
            while path != "/":
                path, name = os.path.split(path)
                is_known = path in self._folders
                self._folders.setdefault(path, set()).add(name)
                if is_known:
                    break
        self._names = set().union(*self._folders.values())
        self._real_folders: dict[str, str] = {}

    def install(self) -> None:
        """Patch Python's file and import functions for good, to read files as submitted."""
        for module, names, replacement in (
            (io, "open", self._open),
            (io, "open_code", self._open_code),
            (os, "open", self._open_descriptor),
            (os, "stat lstat access listxattr getxattr", self._stat),
            (os, "listdir", self._listdir),
            (os, "scandir", self._scandir),
            (os, "remove unlink", self._remove),
            (os, "rename replace", self._rename),
            (os, "system", self._run_command),
            (subprocess, "run call", self._run_command),
        ):
            for name in filter(vars(module).__contains__, names.split()):
                original = getattr(module, name)
                wrapper = _Wrapper(original, replacement)
                setattr(module, name, wrapper)
                wrapper.__module__ = module.__name__  # Where pickle looks for it.
                for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                    if original in supported:
                        supported.add(wrapper)
        builtins.open = io.open
        if "tokenize" in sys.modules:  # Tracebacks, TorchScript and Triton read source with it.
            vars(sys.modules["tokenize"])["_builtin_open"] = io.open
        self._wrap_imports()

    def _locate(self, path: Any, dir_fd: int | None = None) -> str | None:
        """Return the snapshot's name for a path, if it has a file or a folder there."""
        try:
            text = os.fsdecode(path).rstrip("/")
            folder, _, name = text.rpartition("/")
            if name not in self._names and name not in (".", ".."):
                return None
            if not text.startswith("/"):
                here = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
                folder = f"{here}/{folder}"
        except (TypeError, OSError):  # A descriptor, or a working directory that is gone.
            return None
        found = os.path.normpath(os.path.join(self._real_folder(folder or "/"), name))
        return found if found in self._snapshot.files or found in self._folders else None

    def _real_folder(self, folder: str) -> str:
        real = self._real_folders.get(folder)
        if real is None:
            if len(self._real_folders) > _MOST_REMEMBERED:
                self._real_folders.clear()
            self._real_folders[folder] = folder  # realpath comes back here through os.lstat.
            self._real_folders[folder] = real = os.path.realpath(folder)
        return real

    def _locate_folder(self, path: Any) -> str | None:
        """Like `_locate`, but the path's last part may be a link to the folder."""
        try:
            found = self._real_folder(os.path.join(os.getcwd(), os.fsdecode(path or ".")))
        except (TypeError, OSError):
            return None
        return found if found in self._folders else None

    def _files_in(self, found: str | None) -> Iterator[str]:
        """Yield the snapshot's files at or below a path that was located."""
        if found in self._snapshot.files:
            yield found
        for name in self._folders.get(found or "", ()):
            yield from self._files_in(os.path.join(found or "", name))

    def redirected_path(self, path: Any, dir_fd: int | None = None) -> str | None:
        """Return the path of a file's submit-time copy if the user has edited it since, or None."""
        found = self._locate(path, dir_fd)
        if found in self._folders:
            self._restore_folder(found)
        if found not in self._snapshot.files or not self._snapshot.is_user_edited(found):
            return None
        self._restore_folder(os.path.dirname(found))
        return self._snapshot.copy_path(found)

    def _restore_folder(self, folder: str) -> None:
        """Make a removed folder again, empty, if the run is to see files in it."""
        if not _exists(folder) and any(map(self._snapshot.is_user_edited, self._files_in(folder))):
            self._restore_folder(os.path.dirname(folder))
            with contextlib.suppress(OSError):
                os.mkdir(folder)

    def _removed_files(self, path: Any) -> dict[str, str]:
        """Return the files that the user has removed from a folder, each with its copy."""
        if not (folder := self._locate_folder(path)):
            return {}
        self._restore_folder(folder)
        with contextlib.suppress(OSError):
            missing = self._folders[folder].difference(_listdir(folder))
            copies = {name: self.redirected_path(os.path.join(folder, name)) for name in missing}
            return {name: copy for name, copy in copies.items() if copy}
        return {}

    def _before_write(self, found: str | None, flags: int = os.O_TRUNC) -> None:
        for file in self._files_in(found):
            if not flags & os.O_APPEND and self._snapshot.is_user_edited(file):
                self._snapshot.back_up_user_edit(file)
                if not flags & os.O_TRUNC:
                    self._snapshot.restore_from_copy(file)
            self._snapshot.mark_as_shared_output(file)
            self._snapshot.retire_copy(file)

    def _share(self, path: Any, dir_fd: int | None) -> None:
        """Tell other runs of a write, even to a new file, of which a later run may have a copy."""
        with contextlib.suppress(OSError, TypeError):
            folder, name = os.path.split(os.path.join(os.getcwd(), os.fsdecode(path)))
            real = f"{self._real_folder(folder)}/{name}" if dir_fd is None else ""
            if real.startswith(f"{self._snapshot.root}/"):
                self._snapshot.mark_as_shared_output(real)

    # The wrapped functions. Each gets the original first.

    def _open(self, original: Callable[..., Any], /, file: Any, *more: Any, **options: Any) -> Any:
        writes = any(letter in "wa+" for letter in str(more[0] if more else options.get("mode")))
        is_ours = self._locate(file) or (writes and not isinstance(file, int))
        if is_ours and len(more) < 7 and not options.get("opener"):
            options["opener"] = functools.partial(self._open_descriptor, _os_open, mode=0o666)
        return original(file, *more, **options)

    def _open_code(self, original: Callable[..., Any], path: str) -> Any:
        return original(self.redirected_path(path) or path)

    def _open_descriptor(
        self, original: Callable[..., int], path: Any, flags: int, *more: Any, **options: Any
    ) -> int:
        found = self._locate(path, options.get("dir_fd"))
        if flags & _WRITES:
            target = self._locate(os.path.realpath(path)) if _is_link(path) else None
            for file in {found, target} & self._snapshot.files.keys():
                self._before_write(file, flags)
            self._share(path, options.get("dir_fd"))
        elif found in self._snapshot.files and (copy := self.redirected_path(found)):
            if not (self._is_quiet or found.endswith(".py")):
                self._snapshot.print_once(
                    f"{found} has changed, and the run reads it as it was submitted; "
                    "`ezpz submit --live-path` leaves a file out of the snapshot"
                )
            path = copy
        return original(path, flags, *more, **options)

    def _stat(self, original: Callable[..., Any], path: Any, *more: Any, **options: Any) -> Any:
        copy = self.redirected_path(path, options.get("dir_fd"))
        is_link = copy and original.__name__ == "lstat" and _is_link(path)
        return original(path if is_link or not copy else copy, *more, **options)

    def _listdir(self, original: Callable[..., Any], path: Any = None) -> list[Any]:
        removed = self._removed_files(path)
        names = map(os.fsencode, removed) if isinstance(path, bytes) else removed
        return [*original(path), *names]

    def _scandir(self, original: Callable[..., Any], path: Any = None) -> Any:
        removed = {} if isinstance(path, bytes) else self._removed_files(path)
        if not removed:
            return original(path)
        with original(path) as entries:
            more = [_Entry(os.path.join(path or ".", name), removed[name]) for name in removed]
            return _Entries([*entries, *more])

    def _remove(self, original: Callable[..., None], path: Any, **options: Any) -> None:
        found = self._locate(path, options.get("dir_fd"))
        if found in self._snapshot.files:
            is_only_a_copy = self._snapshot.is_user_edited(found) and not _exists(found)
            self._before_write(found)
            if is_only_a_copy:
                return
        original(path, **options)

    def _rename(self, original: Callable[..., None], src: Any, dst: Any, **options: Any) -> None:
        target = self._locate(dst, options.get("dst_dir_fd"))
        self._before_write(self._locate(src, options.get("src_dir_fd")))
        self._before_write(target)
        self._share(dst, options.get("dst_dir_fd"))
        try:
            original(src, dst, **options)
        except OSError as error:
            # In a container, a copy of an edited file is mounted on it.
            if error.errno != errno.EBUSY or target not in self._snapshot.files:
                raise
            import shutil

            shutil.copyfile(src, dst)
            os.unlink(src)

    def _run_command(self, original: Callable[..., Any], *more: Any, **options: Any) -> Any:
        """Retire the copies of files that a command names and that change while it runs."""
        text = str(more[0] if more else options.get("args") or options.get("command"))
        files = () if "python" in text else self._snapshot.files  # Python has its own view.
        named = {path: _changed_at(path) for path in files if os.path.basename(path) in text}
        try:
            return original(*more, **options)
        finally:
            for path, before in named.items():
                if _changed_at(path) != before:
                    self._snapshot.retire_copy(path)

    def _wrap_imports(self) -> None:
        get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

        def data_as_submitted(loader: SourceFileLoader, path: str) -> bytes:
            return get_data(loader, self.redirected_path(path) or path)

        def code_as_submitted(loader: SourceFileLoader, name: str) -> Any:
            # The bytecode in __pycache__ is that of the edited file, and must stay so.
            if self.redirected_path(loader.path):
                return loader.source_to_code(loader.get_data(loader.path), loader.path)
            return get_code(loader, name)

        SourceFileLoader.get_data = data_as_submitted  # type: ignore[method-assign, assignment]
        SourceFileLoader.get_code = code_as_submitted  # type: ignore[method-assign, assignment]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Find a module that the user removed or edited after `ezpz submit`, in path order."""
        stem = name.rpartition(".")[2]
        if stem not in self._names and f"{stem}.py" not in self._names:
            return None
        folders = [entry for entry in (sys.path if path is None else path) if type(entry) is str]
        for number, folder in enumerate(folders):
            place = os.path.abspath(os.path.join(folder, stem))
            self.redirected_path(place)  # A package with no __init__.py needs only its folder.
            for file in (f"{place}/__init__.py", f"{place}.py"):
                if self.redirected_path(file):
                    earlier = PathFinder.find_spec(name, folders[:number])
                    is_hidden = earlier and earlier.origin
                    return None if is_hidden else spec_from_file_location(name, file)
        return None


class _Entry:
    """An `os.DirEntry` for a file that only the snapshot has."""

    def __init__(self, path: str, copy: str) -> None:
        self.name, self.path, self._copy = os.path.basename(path), path, copy

    def __fspath__(self) -> str:
        return self.path

    def is_file(self, follow_symlinks: bool = True) -> bool:
        return True

    def is_dir(self, follow_symlinks: bool = True) -> bool:
        return False

    is_symlink = is_junction = is_dir

    def stat(self, follow_symlinks: bool = True) -> os.stat_result:
        return stat(self._copy)

    def inode(self) -> int:
        return self.stat().st_ino


class _Entries(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """What `os.scandir` returns, for a list."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: object) -> None:
        """There is no descriptor to close."""

    __exit__ = close


def _changed_at(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return lstat(path).st_ctime_ns
    return None


def _exists(path: str) -> bool:
    return _changed_at(path) is not None


def _is_link(path: Any) -> bool:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return bool(os.readlink(path))
    return False


def run_script_as_submitted(view: SnapshotView) -> None:
    """Restart Python on the submit-time copy of its script, if the user has edited that since.

    The interpreter opens its script in C, which ezpz's patches of `open` do not reach.
    """
    if sys.argv[0] not in ("", "-", "-c", "-m") and view.redirected_path(sys.argv[0]):
        whole = getattr(sys, "orig_argv", [sys.executable, *sys.argv])
        options = [word for word in whole[1 : -len(sys.argv)] if word != "--"]
        os.execv(sys.executable, [sys.executable, *options, "-c", _RUN_SCRIPT, *sys.argv])


# It leaves no name of its own in `__main__`.
_RUN_SCRIPT = """
def _compile():
    import os, sys
    del sys.argv[0], globals()["_compile"]
    globals().update(__file__=os.path.join(os.getcwd(), sys.argv[0]), __cached__=None)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(__file__))
    with open(__file__, "rb") as file:
        return compile(file.read(), __file__, "exec")
exec(_compile())
"""
