"""The base classes of file formats."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa

from estimators.data.arguments import FileOptions
from estimators.data.formats.streams import Stream, streams_of
from estimators.data.formats.temp_store import TempStore
from estimators.data.fragments import Fragment
from estimators.files import as_path


class Format(abc.ABC):
    """A file format that `Dataset` reads. Subclass it, and register the class under a name.

    A format only turns a file into Arrow record batches. `Dataset` does the rest: it finds and
    decompresses the files, converts each field to the type that its column asks for, shuffles,
    splits, resumes, and names the file and row of a bad value. To that end it reads each file once,
    on first use, and keeps the batches in a temporary file.

    Example:
        A format for ORC, which `Dataset("clicks.orc")` then detects, and which `format="orc"`
        names in Python or in a config::

            @register("format", "orc")
            class Orc(Format):
                def recognizes(self, name, head):
                    return head.startswith(b"ORC")

                def read(self, file):
                    return pyarrow.orc.read_table(file).to_batches()
    """

    def recognizes(self, name: str, head: bytes) -> bool:
        """Returns whether a file is in this format. By default it must be named with `format=`.

        The built-in formats are asked first, and text that no format recognizes is read as CSV.

        Args:
            name: The file's name, without its folder.
            head: Its first 1,024 bytes, decompressed.
        """
        return False

    @abc.abstractmethod
    def read(self, file: BinaryIO) -> Iterable[pa.RecordBatch]:
        """Returns or yields the rows of a file, in batches of any size.

        The same file must give the same batches each time, or a run cannot resume in it. A column
        holds numbers, text, booleans, times or lists of these, with nulls for missing values. Each
        batch needs every field that the model reads. Any exception is reported as a `DataError`
        that names the file.

        Args:
            file: The open file, decompressed.
        """


class IndexedFormat(Format):
    """A format whose files can be read from the middle, and so need no temporary copy.

    This interface changes with the reader, so it is not public.
    """

    @abc.abstractmethod
    def fragments(
        self, stream: Stream, options: FileOptions, store: TempStore
    ) -> Sequence[Fragment]:
        """Opens a file, and returns no fragment if it is empty."""

    def read(self, file: BinaryIO) -> Iterator[pa.RecordBatch]:
        [stream] = streams_of(as_path(file.name))
        for fragment in self.fragments(stream, FileOptions(), TempStore()):
            keys = tuple(fragment.keys)
            for rows, load in fragment.walk(keys, together=1):
                yield pa.record_batch(dict(fragment.decode([load()], rows, keys)))
