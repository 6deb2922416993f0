"""Names the formats that are not read, whose files would otherwise pass for damaged text."""

import re

from estimators.data.arguments import FileOptions
from estimators.data.formats.streams import Stream
from estimators.errors import DataError

_BINARY = {
    "an Excel file (xls)": rb"\xd0\xcf\x11\xe0",
    "an ORC file": rb"ORC.{0,16}[\x00-\x08]",
    "a Feather file of version 1": rb"FEA1\0",
    "an Avro file": rb"Obj\x01",
    "an SQLite database": rb"SQLite format 3\0",
    "an HDF5 file": rb"\x89HDF",
    "a NumPy file": rb"\x93NUMPY",
    "a pickle": rb"\x80[\x04\x05]\x95",
}
_ARCHIVES = {
    "a tar archive": rb".{257}ustar(\0|  \0)",
    "a 7z archive": rb"7z\xbc\xaf",
    "a RAR archive": rb"Rar!\x1a",
    "an LZ4 file": rb"\x04\x22\x4d\x18",
    "an archive within an archive": rb"\x1f\x8b|PK\x03\x04",
}
_TEXT = {
    "JSON that does not have an object on each line": rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:',
    "a LIBSVM file": rb"(#[^\n]*\n)*[-+]?\d[-+.,\de]*([ \t]+(qid|\d+):[-+.\deE]+)+(\s|$)",
}


def refuse(stream: Stream, options: FileOptions) -> None:
    """Raises if the file is in such a format. Text is let through if the user says how it reads."""
    head, _ = stream.head(1024)
    described = options.format or options.names or options.delimiter or options.skip_rows
    for kind, signature in (_BINARY | _ARCHIVES | ({} if described else _TEXT)).items():
        if re.match(signature, head, re.DOTALL):
            advice = "Unpack it" if kind in _ARCHIVES else "Save it as CSV or Parquet"
            raise DataError(f"{stream.name} is {kind}, a format that is not read. {advice}.")
