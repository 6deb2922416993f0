"""Finds the files that a source names."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from estimators import files
from estimators.errors import ConfigError, DataError, suggest
from estimators.files import AnyPath, RemoteError, RemotePath

_PACKAGE = "package://"
_NOT_DATA = (".crc", ".json", ".md", ".names", ".pbtxt", ".yaml", ".yml")
_JSON_ADVICE = (
    "Files that end in .json count only with `format='jsonl'`, which for `init` is "
    "`--format jsonl`."
)


def is_paths(source: object) -> bool:
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def find(
    named: str | os.PathLike | Sequence[str | os.PathLike], format: str | None = None
) -> list[AnyPath]:
    """Expands paths, globs and folders, each in order of name, for files in any `format` or one."""
    sources = [named] if isinstance(named, str | os.PathLike) else named
    if not sources:
        raise DataError("The list of files is empty. Name at least one.")
    try:
        return [path for source in sources for path in _expand(source, format)]
    except (ConfigError, RemoteError) as error:
        raise DataError(str(error)) from None


def absolute(named: str | os.PathLike | Sequence[str | os.PathLike]) -> list[str]:
    """Returns paths or globs that mean the same from any working folder."""
    given = [named] if isinstance(named, str | os.PathLike) else named
    sources = [os.fspath(source) for source in given]
    return [own if "://" in own else os.path.abspath(os.path.expanduser(own)) for own in sources]


def is_data(name: PurePath, format: str | None = None) -> bool:
    """Whether a file in a folder or an archive is data, rather than a marker or a description."""
    return not (
        any(part.startswith((".", "_")) for part in name.parts)
        or (
            name.suffix.lower() in _NOT_DATA and (name.suffix.lower(), format) != (".json", "jsonl")
        )
        or name.stem.upper() in ("README", "LICENSE", "LICENCE")
    )


def _expand(named: str | os.PathLike, format: str | None) -> list[AnyPath]:
    if isinstance(named, RemotePath) and named.status:
        return [named]  # A listing has found it already.
    source = os.fspath(named)
    if source.startswith(_PACKAGE):
        source = _in_package(source)
    source = os.path.expanduser(source)
    path = files.as_path(source)
    if path.exists() if isinstance(path, RemotePath) else os.path.exists(source):
        return _files_at(path, format)
    if not any(character in source for character in "*?["):
        raise DataError(f"{source} does not exist. {_nearest(path)}")
    # `**` matches a folder and the files in it as well.
    found = dict.fromkeys(
        file
        for match in files.glob(source)
        if is_data(_found_part(match, path), format)
        for file in _files_at(match, format)
    )
    if not found:
        where = "" if isinstance(path, RemotePath) else f", from the folder {Path.cwd()}"
        raise DataError(
            f"No file matches {source}{where}. {_JSON_ADVICE * source.endswith('json')}".strip()
        )
    return list(found)


def _found_part(match: AnyPath, pattern: AnyPath) -> PurePath:
    """Returns the name of a match, under those of its folders that the pattern does not spell."""
    parts = pattern.parts
    fixed = next(i for i, part in enumerate(parts) if set(part) & set("*?["))
    folders = [folder for folder in match.parts[fixed:-1] if folder not in parts[fixed:]]
    return PurePath(*folders, match.name)


def _files_at(path: AnyPath, format: str | None) -> list[AnyPath]:
    if path.is_file():
        return [files.pinned(path)]
    if not path.is_dir():
        raise DataError(f"{path} is not a regular file. Input is read more than once, so save it.")
    depth = len(path.parts)
    found = [
        f for f in path.rglob("*") if f.is_file() and is_data(PurePath(*f.parts[depth:]), format)
    ]
    if not found:
        raise DataError(f"The folder {path} holds no data file. {_JSON_ADVICE}")
    return sorted(found, key=lambda file: file.parts)


def _nearest(path: AnyPath) -> str:
    if not path.parent.is_dir():
        return f"Nor does the folder {path.parent.absolute()}."
    return suggest(path.name, (other.name for other in path.parent.iterdir()))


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
