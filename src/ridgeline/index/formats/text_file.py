"""Reads a file as text, decompressing it if need be. One that is too large is refused before it is held."""

import json
import os
import re
import stat
import tempfile
from importlib import import_module
from pathlib import Path
from typing import IO

MAX_FILE_BYTES = 2**30  # on disk, and again after decompression

# By how a file starts. The modules are imported on use, since a Python may be built without any of them.
_COMPRESSIONS = {
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ("Zstandard", "compression.zstd"),  # or a skippable frame
    rb"\x1f\x8b": ("gzip", "gzip"),
    rb"\xfd7zXZ\x00": ("xz", "lzma"),
    rb"BZh[1-9]": ("bzip2", "bz2"),
}
_NOT_TEXT = {
    rb"SQLite format 3\x00": "a database; `ridgeline index restore` takes an index's backup",
    rb"PK\x03\x04|.{257}ustar[\x00 ]": "an archive; unpack it and name its files",
}


def read_text(path: Path, limit: int | None = None) -> str:
    """`-` is standard input."""
    limit = limit or MAX_FILE_BYTES
    with open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and file.tell() == 0:
            return text_of(file, limit)
        with tempfile.TemporaryFile() as copy:  # a pipe tells its size only by ending
            while copy.tell() <= limit and (chunk := file.read(2**20)):
                copy.write(chunk)
            return text_of(copy, limit)


def text_of(file: IO[bytes], limit: int) -> str:
    """All of a seekable file."""
    if file.seek(0, os.SEEK_END) > limit:
        raise ValueError(f"larger than {size_label(limit)}")
    data = _decompressed(file, limit)
    for start, what in _NOT_TEXT.items():
        if re.match(start, data, re.DOTALL):
            raise ValueError(f"this is {what}")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"not {error.encoding.upper()} text at byte {error.start}") from None


def size_label(size: int) -> str:
    return f"{size / 2**30:g} GiB" if size >= 2**30 else f"{size / 2**20:g} MiB"


def _decompressed(file: IO[bytes], limit: int) -> bytes:
    file.seek(0)
    head = file.read(8)
    file.seek(0)
    compression = next((found for start, found in _COMPRESSIONS.items() if re.match(start, head)), None)
    if compression is None:
        return file.read()
    name, module = compression
    with import_module(module).open(file) as stream:
        try:
            if stream.seek(limit + 1) <= limit:  # seeking decompresses without keeping anything
                stream.seek(0)
                return stream.read()
        except EOFError:
            raise ValueError(f"the {name} data is cut short") from None
        except MemoryError:
            raise
        except Exception as error:  # the four modules' errors have no other base in common
            raise ValueError(f"damaged {name} data ({error})") from None
    raise ValueError(f"larger than {size_label(limit)} once decompressed")
