"""Machine code on disk, named by a digest of everything that shapes it.

Numba's own cache watches only the file that defines a function, so it goes stale when a shared module
changes. Here such a change makes a new name.
"""

import contextlib
import hashlib
import os
import sys
import uuid
from pathlib import Path

import llvmlite
import numba

from ...._cache import cache_root
from . import host

PACKAGE = Path(__file__).parents[3]
CHECKSUM_BYTES = hashlib.sha256().digest_size
NUMBA_SETTINGS = ("OPT", "DEBUGINFO_DEFAULT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE")


def _find_sources() -> list[Path]:
    """Every module that a CPU kernel may draw on."""
    modules = (path for part in ("backends", "ops") for path in (PACKAGE / part).rglob("*.py"))
    return sorted(path for path in modules if "gpu" not in path.relative_to(PACKAGE).with_suffix("").parts)


def _digest() -> str:
    digest = hashlib.sha256()
    for path in _find_sources():
        digest.update(os.fsencode(path.relative_to(PACKAGE)) + hashlib.sha256(path.read_bytes()).digest())
    settings = [getattr(numba.config, name) for name in NUMBA_SETTINGS]
    toolchain = (numba.__version__, llvmlite.__version__, sys.version, settings)
    digest.update(repr((toolchain, sys.platform, host.CPU_NAME, sorted(host.FEATURES))).encode())
    return digest.hexdigest()[:24]


# Taken at import, so that it describes the sources this process runs even if they are then replaced.
DIGEST = _digest()
SOURCES = frozenset(_find_sources())


def folder() -> Path:
    return cache_root() / "cpu" / DIGEST


def read(name: str) -> bytes | None:
    """Returns the stored code, or None if it is missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    checksum, code = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def write(name: str, code: bytes) -> None:
    """Stores the code atomically. Without a writable folder, each process compiles for itself."""
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        # Not a private temporary file: a cache filled while building an image must serve its other users.
        draft = folder() / f"{uuid.uuid4().hex}.draft"
        try:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(folder() / name)
        finally:
            draft.unlink(missing_ok=True)
