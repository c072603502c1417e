"""The models and data sets that a run took from the Hugging Face cache."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz.common.text import SETTINGS_LIMIT, InputError, read_text
from ezpz.node.hf_cache import cache_variables_for_home, hf_datasets_cache, hf_hub_cache

Used = Mapping[str, Mapping[str, str | None]]


def title(repository: str) -> str:
    kind, _, name = repository.partition("--")
    return f"the {'data set' if kind == 'datasets' else 'model'} {name.replace('--', '/')}"


def download_command(repository: str, revision: str) -> str:
    kind, _, name = repository.partition("--")
    of_kind = "" if kind == "models" else f" --repo-type {kind.removesuffix('s')}"
    return f"hf download {name.replace('--', '/')}{of_kind} --revision {revision}"


def downloads(used: Used) -> list[str]:
    pairs = ((name, revision) for name, revisions in used.items() for revision in revisions)
    return [f"{title(name)}: `{download_command(name, revision)}`" for name, revision in pairs]


def differences(used: Used, env: Mapping[str, str], minds_refs: bool) -> Iterator[str]:
    for repository, revisions in used.items():
        folder = hf_hub_cache(env) / repository
        for revision, ref in revisions.items():
            now = revision
            if ref and minds_refs:
                with contextlib.suppress(InputError):
                    now = read_text(folder / "refs" / ref, SETTINGS_LIMIT, "replace").strip()
            if now != revision:
                yield f"{title(repository)}: was revision {revision}, and your {ref} is {now[:40]}"
            elif not (
                (folder / "snapshots" / revision).is_dir()
                or any(hf_datasets_cache(env).glob(f"*/*/*/{revision}"))
            ):
                fetch = download_command(repository, revision)
                yield f"{title(repository)} is not in your cache as it was; `{fetch}` fetches it"


def changes(old: Used, new: Used) -> Iterator[str]:
    for repository in sorted(old.keys() & new.keys()):
        if old[repository].keys() != new[repository].keys():
            then, now = (" and ".join(used[repository]) for used in (old, new))
            yield f"{title(repository)}: was revision {then}, and the rerun used {now}"


def link_revisions(used: Used, env: Mapping[str, str], home: Path) -> list[str]:
    """Link the recorded revisions into a guest's cache. Return the paths that it must see."""
    lent = []
    for repository, revisions in used.items():
        theirs = hf_hub_cache(cache_variables_for_home(str(home))) / repository
        for revision, ref in revisions.items():
            snapshot = hf_hub_cache(env) / repository / "snapshots" / revision
            for file in filter(Path.is_file, snapshot.rglob("*")):
                link = theirs / "snapshots" / revision / file.relative_to(snapshot)
                _make_room(link, home).symlink_to(target := file.resolve())
                # Large files may lie in a folder that all repositories share.
                is_own = target.is_relative_to((hf_hub_cache(env) / repository).resolve())
                lent.append(str(target.parent if is_own else target))
            if ref and snapshot.is_dir():
                _make_room(theirs / "refs" / ref, home).write_text(revision)
    return list(dict.fromkeys(lent))


def _make_room(file: Path, home: Path) -> Path:
    """An earlier run of the guest's may have left links that lead out."""
    for folder in reversed(file.parents):
        if folder.is_relative_to(home):
            if folder.is_symlink():
                folder.unlink()
            folder.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)
    return file
