"""A path in S3, Google Cloud Storage or Azure, with the methods of `pathlib.Path` that we use.

A store has only objects, so a folder is the objects whose names begin with its own. Nor can it
rename. Instead, a folder that is being filled or emptied has a marker beside it, and does not
exist for any reader while that marker does.
"""

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import io
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from estimators.files import client
from estimators.files.download import Download

T = TypeVar("T")

# It sorts after the folder, so a listing that saw a part of the folder then sees the marker too.
_UNFINISHED = "~unfinished"
# Finding out a file's format reads its start several times over.
_HEAD_BYTES = 1 << 18
# A larger file is uploaded in parts. The chunk of a checkpoint takes one request.
_PART_BYTES = 32 << 20

write_guards: dict["RemotePath", Callable[[], None]] = {}
"""For each folder that this process has leased, what raises once it may no longer write there."""


class Status(NamedTuple):
    """An object's size and version, under the names that `os.stat` uses.

    `st_ino` is the object's entity tag. That changes with every change of the content, and the
    store's time does not, since it is only good to a second.
    """

    st_size: int
    st_mtime_ns: int
    st_ino: str
    st_ctime_ns: int = 0

    @classmethod
    def of(cls, meta: Any) -> "Status":
        seconds = int(meta["last_modified"].timestamp())
        return cls(meta["size"], seconds * 10**9, meta["e_tag"])


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    """An object or a folder.

    Attributes:
        root: The scheme and the bucket, such as `s3://logs`.
        names: The parts of the path within the bucket.
        status: Pins the path to one version of a file, as a listing saw it. Then `stat` sends no
            request, and a read fails if the file has changed.
        listed_folder: Whether a listing saw a folder here, so that `is_dir` need not ask again.
    """

    root: str
    names: tuple[str, ...] = ()
    status: Status | None = dataclasses.field(default=None, compare=False, repr=False)
    listed_folder: bool = dataclasses.field(default=False, compare=False, repr=False)

    def __str__(self) -> str:
        return "/".join(self.parts)

    __fspath__ = __str__

    def __truediv__(self, other: str | PurePosixPath) -> "RemotePath":
        joined = posixpath.normpath(f"/{self.key}/{other}")
        return RemotePath(self.root, tuple(filter(None, joined.split("/"))))

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.root, *self.names)

    @property
    def key(self) -> str:
        return "/".join(self.names)

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else self.root.partition("://")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.root, self.names[:-1])

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def is_relative_to(self, other: "RemotePath | Path") -> bool:
        return self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: "RemotePath | Path") -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not in {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def absolute(self) -> "RemotePath":
        return self

    resolve = absolute

    # Looking around.

    def stat(self) -> Status:
        return self.status or Status.of(self._request(lambda store: store.head(self.key)))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        try:
            return bool(self.names and not self.listed_folder and self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        if self.status or self.listed_folder:
            return self.listed_folder
        first = self._request(lambda store: next(store.list(self.key, chunk_size=1), None))
        return not self.names or (bool(first) and not self._marker.is_file())

    def iterdir(self) -> Iterator["RemotePath"]:
        """Lists the folder, which is empty if it does not exist."""
        children = {child.name: child for child in self._children()}
        for name, child in children.items():
            if not name.endswith(_UNFINISHED) and name + _UNFINISHED not in children:
                yield child

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest or "*")
            for child in self.iterdir():
                yield from () if child.status else child.glob(pattern)
        elif rest and not set(first) & set("*?["):
            yield from (self / first).glob(rest)
        else:
            for child in self.iterdir():
                if fnmatch.fnmatchcase(child.name, first):
                    yield from child.glob(rest) if rest else [child]

    def rglob(self, pattern: str) -> Iterator["RemotePath"]:
        """Lists the files at any depth. Unlike `pathlib`, it leaves out the folders."""
        found = self._request(lambda store: store.list(self.key).collect())
        files = [self._listed(meta) for meta in found]
        # Some programs store an empty object for each folder.
        folders = {file.names[:depth] for file in files for depth in range(len(file.names))}
        folders.add(self.names)
        return (f for f in files if f.names not in folders and fnmatch.fnmatchcase(f.name, pattern))

    # Reading.

    def open(self, mode: str = "rb", buffering: int = -1, *, stop: int | None = None) -> Any:
        """Opens the present version of the file for reading, as though it ended at `stop`."""
        if mode != "rb":
            raise io.UnsupportedOperation(f"{self} is in an object store: write it whole.")
        status = self.stat()
        size = status.st_size if stop is None else min(stop, status.st_size)
        fetch = functools.partial(self._fetch, status)
        raw: Any = Download(fetch, size, read_ahead=buffering != 0)
        raw.name = str(self)
        return raw if buffering == 0 else io.BufferedReader(raw, _HEAD_BYTES)

    def read_bytes(self) -> bytes:
        return self.read_version()[0]

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def read_version(self) -> tuple[bytes, Any]:
        """Returns the content, and the version that `write_if` takes."""

        def get(store: Any) -> tuple[bytes, Any]:
            answer = store.get(self.key)
            version = _version(answer.meta)
            return bytes(answer.bytes()), version

        return self._request(get)

    # Writing. An object is always replaced whole.

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since a folder comes with its first file."""

    def write_bytes(self, data: Any) -> None:
        self._change(lambda store: store.put(self.key, data, use_multipart=False))

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    def write_if(self, data: bytes, version: Any) -> Any:
        """Replaces that version of the file, or with `None`, creates it. Returns the new version.

        Raises `ChangedError` if another writer came first. No other may write the same `data`.
        """
        mode = version or "create"
        try:
            return _version(self._request(lambda store: store.put(self.key, data, mode=mode)))
        except client.ChangedError:
            # If the answer to a write was lost, then its retry is refused because of that write.
            found, version = self.read_version()
            if found != data:
                raise
            return version

    def copy_from(self, source: "RemotePath | Path") -> None:
        """Uploads a local file or folder, or has the store copy one from the same bucket.

        The deepest files go first, so that a manifest arrives after what it describes.
        """

        def copy(file: RemotePath | Path) -> None:
            key = "/".join(self.names + file.parts[len(source.parts) :])
            if isinstance(file, RemotePath):
                self._change(lambda store: store.copy(file.key, key))
            else:
                self._change(lambda store: store.put(key, file, chunk_size=_PART_BYTES))

        found = [source] if source.is_file() else source.rglob("*")
        for level in reversed(_by_depth(file for file in found if file.is_file())):
            client.in_parallel(copy, level)

    def rename(self, target: "RemotePath | Path") -> "RemotePath":
        """Moves a folder, by copying it."""
        assert isinstance(target, RemotePath)
        with target.unfinished():
            target.copy_from(self)
        self.remove()
        return target

    def unlink(self) -> None:
        """Deletes the file, if it exists."""

        def delete(store: Any) -> None:
            with contextlib.suppress(FileNotFoundError):
                store.delete(self.key)

        self._change(delete)

    def clear(self) -> None:
        """Deletes the files of a folder, a manifest before what it describes."""
        for level in _by_depth(self.rglob("*")):
            client.in_parallel(RemotePath.unlink, level)

    def remove(self) -> None:
        """Deletes a folder, all at once as far as readers can tell."""
        with self.unfinished():
            pass

    @contextlib.contextmanager
    def unfinished(self) -> Iterator[None]:
        """Hides and empties the folder, and shows it again only if the block ends without error."""
        self._marker.write_bytes(b"")
        self.clear()
        yield
        self._marker.unlink()

    def remove_unfinished(self) -> None:
        """Deletes the folders in this one that a killed writer left hidden."""
        for child in self._children():
            if child.name.endswith(_UNFINISHED):
                child.with_name(child.name.removesuffix(_UNFINISHED)).remove()

    @property
    def _marker(self) -> "RemotePath":
        return self.with_name(self.name + _UNFINISHED)

    def _listed(self, meta: Any) -> "RemotePath":
        return RemotePath(self.root, tuple(meta["path"].split("/")), Status.of(meta))

    def _children(self) -> list["RemotePath"]:
        found = self._request(lambda store: store.list_with_delimiter(self.key))
        files = [self._listed(meta) for meta in found["objects"] if meta["path"] != self.key]
        folders = (tuple(key.split("/")) for key in found["common_prefixes"])
        return files + [RemotePath(self.root, names, listed_folder=True) for names in folders]

    def _fetch(self, status: Status, start: int, stop: int) -> memoryview:
        if stop <= _HEAD_BYTES:
            return _head(self, status)[start:stop]
        return _get_range(self, status, start, stop)

    def _request(self, send: Callable[[Any], T]) -> T:
        return client.request(self.root, self.key, send)

    def _change(self, send: Callable[[Any], object]) -> None:
        def guarded(store: Any) -> None:
            for folder, guard in list(write_guards.items()):
                if self.is_relative_to(folder):
                    guard()
            send(store)

        client.request(self.root, self.key, guarded, writes=True)


def _by_depth(files: Iterable[Any]) -> list[list[Any]]:
    """Groups paths by their number of parts, the fewest first."""
    levels = collections.defaultdict(list)
    for file in files:
        levels[len(file.parts)].append(file)
    return [levels[depth] for depth in sorted(levels)]


def _version(answer: Any) -> dict[str, str]:
    """S3 and Azure know a version by its entity tag, and Google Cloud Storage by a number."""
    return {key: answer[key] for key in ("e_tag", "version") if answer[key]}


@functools.lru_cache(maxsize=32)
def _head(path: RemotePath, status: Status) -> memoryview:
    return _get_range(path, status, 0, min(status.st_size, _HEAD_BYTES))


def _get_range(path: RemotePath, status: Status, start: int, stop: int) -> memoryview:
    key = path.key
    options = {"range": (start, stop), "if_match": status.st_ino}
    data = client.request(path.root, key, lambda store: store.get(key, options=options).bytes())
    return memoryview(data)
