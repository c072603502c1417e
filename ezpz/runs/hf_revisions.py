"""Names, compares and lends the Hugging Face models and data sets that a record lists."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from ezpz.common.text import SETTINGS_LIMIT, InputError, read_text
from ezpz.node.hf_cache import Revisions, hf_datasets_cache, hf_hub_cache, home_and_hf_cache_env


def hf_repo_display_name(repository: str) -> str:
    """Turn a Hugging Face cache folder's name, as models--lab--tiny, into "the model lab/tiny"."""
    kind, _, name = repository.partition("--")
    return f"the {'data set' if kind == 'datasets' else 'model'} {name.replace('--', '/')}"


def _download_command(repository: str, revision: str) -> str:
    kind, _, name = repository.partition("--")
    repo_type = "" if kind == "models" else f" --repo-type {kind.removesuffix('s')}"
    return f"`hf download {name.replace('--', '/')}{repo_type} --revision {revision}`"


def hf_download_hints(used: Revisions) -> Iterator[str]:
    """Yield a line with the `hf download` command for each Hugging Face revision in `used`."""
    for repository, revisions in used.items():
        for revision in revisions:
            yield f"{hf_repo_display_name(repository)}: {_download_command(repository, revision)}"


def hf_cache_changes(used: Revisions, env: Mapping[str, str], checks_refs: bool) -> Iterator[str]:
    """Yield a line for each Hugging Face revision that is not cached, or whose branch has moved."""
    for repository, revisions in used.items():
        folder, title = hf_hub_cache(env) / repository, hf_repo_display_name(repository)
        for revision, ref in revisions.items():
            present = revision
            if ref and checks_refs:
                with contextlib.suppress(InputError):
                    present = read_text(folder / "refs" / ref, SETTINGS_LIMIT, "replace").strip()
            tables = hf_datasets_cache(env).glob(f"*/*/*/{revision}")
            if present != revision:
                yield f"{title}: was revision {revision}, and your {ref} is {present[:40]}"
            elif not ((folder / "snapshots" / revision).is_dir() or any(tables)):
                download = _download_command(repository, revision)
                yield f"{title} is not in your cache as it was; {download} fetches it"


def hf_revision_changes(recorded: Revisions, rerun: Revisions) -> Iterator[str]:
    """Yield a line for each Hugging Face repository whose revision differs in a run's rerun."""
    for name in sorted(recorded.keys() & rerun.keys()):
        if recorded[name].keys() != rerun[name].keys():
            old, new = " and ".join(recorded[name]), " and ".join(rerun[name])
            yield f"{hf_repo_display_name(name)}: was revision {old}, and the rerun used {new}"


def link_hf_revisions(used: Revisions, env: Mapping[str, str], home: Path) -> list[str]:
    """Symlink the user's cached Hugging Face revisions into `home`. Return the paths to mount."""
    paths = []
    for repository, revisions in used.items():
        source = hf_hub_cache(env) / repository
        target = hf_hub_cache(home_and_hf_cache_env(str(home))) / repository
        for revision, ref in revisions.items():
            snapshot = source / "snapshots" / revision
            for file in filter(Path.is_file, snapshot.rglob("*")):
                blob = file.resolve()
                _clear_path(target / file.relative_to(source), home).symlink_to(blob)
                # Large files may lie in a folder that all repositories share.
                paths.append(str(blob.parent if blob.is_relative_to(source.resolve()) else blob))
            if ref and snapshot.is_dir():
                _clear_path(target / "refs" / ref, home).write_text(revision)
    return list(dict.fromkeys(paths))


def _clear_path(file: Path, home: Path) -> Path:
    """Make a file's folders, and remove any links there, which untrusted code may have left."""
    for folder in reversed(file.parents):
        if folder.is_relative_to(home):
            if folder.is_symlink():
                folder.unlink()
            folder.mkdir(exist_ok=True)
    file.unlink(missing_ok=True)
    return file
