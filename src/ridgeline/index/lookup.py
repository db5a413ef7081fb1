"""Fetches what is stored, and notices when it is damaged."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .digests import Json, digest, manifest_digest
from .schema import Db, checked

PRINTED_DIGITS = 12  # of a digest, in lists


class NotFound(ValueError):  # noqa: N818
    """No such run, group or note."""


@contextmanager
def intact() -> Iterator[None]:
    """Reports errors as damage to the index. Use it around code that only unpacks what is stored."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise sqlite3.DatabaseError(f"{type(error).__name__}: {error}") from None


def select(db: Db, table: str, condition: str, *values: str | None) -> list[sqlite3.Row]:
    """Rows with sound checksums. A scan counts them too, since a damaged SQL index would just omit one."""
    rows = list(map(checked, db.execute(f"SELECT * FROM {table} WHERE {condition}", values)))
    if db.execute(f"SELECT count(*) FROM {table} NOT INDEXED WHERE {condition}", values).fetchone()[0] != len(
        rows
    ):
        raise sqlite3.DatabaseError(f"an index of its {table} is incomplete")
    return rows


def _check_content(stated: str, content: Json) -> Json:
    """A stored manifest or artifact, if it still has its digest."""
    if stated != (manifest_digest if "spec" in content else digest)(content):
        raise sqlite3.DatabaseError(f"{stated:.19} no longer has its digest")
    return content


class Stored(NamedTuple):
    slug: str
    extra: Json
    manifest: Json


@intact()
def load(db: Db, digest: str, *, rehash: bool = False) -> Stored | None:
    row = db.execute("SELECT * FROM manifests WHERE digest = ?", [digest]).fetchone()
    if row is None:
        return None
    manifest = json.loads(checked(row)["body"])
    return Stored(
        row["slug"], json.loads(row["extra"]), _check_content(digest, manifest) if rehash else manifest
    )


@intact()
def load_body(db: Db, table: str, key: str | None) -> Json | None:
    """A project or source by slug, or an artifact by digest."""
    condition = "digest = ?" if table == "artifacts" else "slug = ?"
    row = db.execute(f"SELECT * FROM {table} WHERE {condition}", [key]).fetchone()
    if row is None:
        select(db, table, condition, key)  # raises if it is there after all
        return None
    body = json.loads(checked(row)["body"])
    return _check_content(str(key), body) if table == "artifacts" else body


def board(db: Db, group: str) -> sqlite3.Row:
    """A group's totals and leaders."""
    if row := db.execute("SELECT * FROM boards WHERE grp = ?", [group]).fetchone():
        return checked(row)
    raise sqlite3.DatabaseError(f"the group {group} has lost its totals")


def find_run(db: Db, name: str, *, to_change: bool = False) -> sqlite3.Row:
    """By its id, or by its digest or the start of it, with or without `sha256:` and a closing ellipsis.

    With `to_change`, a short prefix is refused: a typing slip could retract some other run for good.
    """
    prefix = name.strip().lower().removeprefix("sha256:").rstrip("….")
    if re.fullmatch("[0-9a-f]{1,64}", prefix):
        if to_change and len(prefix) < PRINTED_DIGITS:
            raise ValueError(
                f"a permanent change needs {PRINTED_DIGITS} digits of the run's digest, as lists print it; "
                f"got {name!r}"
            )
        query = "SELECT * FROM runs WHERE digest BETWEEN ?1 AND ?1 || 'g' LIMIT 4"
        rows = db.execute(query, [f"sha256:{prefix}"]).fetchall()
    else:
        rows = db.execute("SELECT * FROM runs WHERE uid = ?", [ascii(prefix)[1:-1]]).fetchall()
    if not rows:
        raise NotFound(f"no run {name!r:.80} in the index")
    if len(rows) > 1:
        some = ", ".join(row["digest"][7 : 15 + len(prefix)] for row in rows)
        raise ValueError(f"{name!r} is ambiguous: it starts several digests, among them {some}")
    return checked(rows[0])


@intact()
def related(db: Db, run: str) -> dict[str, Json]:
    """A run's manifest and those behind it, by role. An unknown workload or implementation is left out."""
    found: dict[str, Json] = {}

    def follow(role: str, digest: str) -> None:
        if stored := load(db, digest):
            found[role] = stored.manifest
        else:
            select(db, "manifests", "digest = ?", digest)  # raises if it is there after all

    follow("run", run)
    for role in ("protocol", "environment", "workload", "implementation"):
        follow(role, found["run"]["spec"][f"{role}Digest"])
    if "workload" in found:
        follow("operation", found["workload"]["spec"]["operationSpecDigest"])
    if lost := {"protocol", "environment", "operation" if "workload" in found else "run"} - found.keys():
        raise sqlite3.DatabaseError(f"{run:.19} has lost its {min(lost)}")
    return found
