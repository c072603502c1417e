"""Where Hugging Face's libraries keep what they download."""

import os
from collections.abc import Mapping
from pathlib import Path


def _home(env: Mapping[str, str]) -> str:
    return env.get("HF_HOME") or f"{env.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


def hub_folder(env: Mapping[str, str]) -> Path:
    """It holds KIND--OWNER--NAME/{refs,snapshots,blobs}."""
    chosen = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE")
    return _expanded(chosen or f"{_home(env)}/hub")


def datasets_folder(env: Mapping[str, str]) -> Path:
    """It holds OWNER___NAME/SUBSET/VERSION/REVISION, with prepared tables."""
    return _expanded(env.get("HF_DATASETS_CACHE") or f"{_home(env)}/datasets")


def variables_for_home(home: str) -> dict[str, str]:
    cache = f"{home}/.cache"
    return {
        "HOME": home,
        "XDG_CACHE_HOME": cache,
        "HF_HOME": f"{cache}/huggingface",
        "HF_HUB_CACHE": f"{cache}/huggingface/hub",
        "HF_DATASETS_CACHE": f"{cache}/huggingface/datasets",
    }
