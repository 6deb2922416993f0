"""Finds the files that a source names."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from estimators.errors import DataError, suggest

_PACKAGE = "package://"
_NOT_DATA = (".crc", ".json", ".md", ".names", ".pbtxt", ".yaml", ".yml")


def is_paths(source: object) -> bool:
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def find(named: str | os.PathLike | Sequence[str | os.PathLike]) -> list[Path]:
    """Expands paths, globs and folders, each in order of name."""
    sources = [named] if isinstance(named, str | os.PathLike) else named
    if not sources:
        raise DataError("The list of files is empty. Name at least one.")
    return [path for source in sources for path in _expand(os.fspath(source))]


def is_data(name: PurePath) -> bool:
    """Whether a file in a folder or an archive is data, rather than a marker or a description."""
    return not (
        any(part.startswith((".", "_")) for part in name.parts)
        or name.suffix.lower() in _NOT_DATA
        or name.stem.upper() in ("README", "LICENSE", "LICENCE")
    )


def _expand(source: str) -> list[Path]:
    if source.startswith(_PACKAGE):
        source = _in_package(source)
    elif "://" in source:
        raise DataError(f"{source} is a URL, and only local files are read. Copy or mount it.")
    source = os.path.expanduser(source)
    if os.path.exists(source):
        return _files_at(Path(source))
    if not any(character in source for character in "*?["):
        raise DataError(f"{source} does not exist. {_nearest(Path(source))}")
    matches = [Path(match) for match in sorted(glob.glob(source, recursive=True))]
    # `**` matches a folder and the files in it as well.
    files = dict.fromkeys(
        file
        for match in matches
        if is_data(_found_part(match, source))
        for file in _files_at(match)
    )
    if not files:
        raise DataError(f"No file matches {source}, from the folder {Path.cwd()}.")
    return list(files)


def _found_part(match: Path, pattern: str) -> PurePath:
    """Returns the name of a match, under those of its folders that the pattern does not spell."""
    parts = PurePath(pattern).parts
    fixed = next(i for i, part in enumerate(parts) if set(part) & set("*?["))
    folders = [folder for folder in match.parts[fixed:-1] if folder not in parts[fixed:]]
    return PurePath(*folders, match.name)


def _files_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"{path} is not a regular file. Input is read more than once, so save it.")
    files = sorted(
        file for file in path.rglob("*") if file.is_file() and is_data(file.relative_to(path))
    )
    if not files:
        raise DataError(f"The folder {path} holds no data file.")
    return files


def _nearest(path: Path) -> str:
    if not path.parent.is_dir():
        return f"Nor does the folder {path.parent.absolute()}."
    return suggest(path.name, os.listdir(path.parent))


def _in_package(source: str) -> str:
    import importlib.metadata

    name, _, rest = source.removeprefix(_PACKAGE).partition("/")
    try:
        distribution = importlib.metadata.distribution(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        raise DataError(
            f"{source} is in the package {name!r}, which is not installed. "
            f"Run `pip install {name}`."
        ) from None
    within = Path(str(distribution.locate_file(name.replace("-", "_"))))
    return str(within / rest if within.is_dir() else distribution.locate_file(rest))
