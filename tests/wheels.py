"""Small real packages, and an index of them on this disk."""

import io
import tarfile
import zipfile
from pathlib import Path


def make_wheel(folder, name, version, requires=(), code="", python=">=3"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines.append(f"Requires-Python: {python}")
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": "\n".join([*lines, *(f"Requires-Dist: {line}" for line in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path := Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
        for inside, text in files.items():
            wheel.writestr(inside, text)
    return path.absolute()


def make_sdist(folder, name, version, files, requires=()):
    """Its PKG-INFO is of the old kind, which no installer believes without running setup.py."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = {
        "PKG-INFO": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{name}.egg-info/requires.txt": "\n".join(requires),
        **files,
    }
    with tarfile.open(path := Path(folder, f"{name}-{version}.tar.gz"), "w:gz") as archive:
        for inside, text in files.items():
            entry = tarfile.TarInfo(f"{name}-{version}/{inside}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path.absolute()
