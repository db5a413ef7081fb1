"""Fetches what is stored, and notices when it is damaged."""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .digests import Json, digest, manifest_digest, primary
from .store import Db, NotFound


@contextmanager
def intact() -> Iterator[None]:
    """Around code that only unpacks what is stored. SQLite has no checksums, so damage first shows there."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise sqlite3.DatabaseError(f"{type(error).__name__}: {error}") from None


def check_content(stated: str, content: Json) -> Json:
    """A stored manifest or artifact, if it still has its digest."""
    if stated != (manifest_digest if "spec" in content else digest)(content):
        raise sqlite3.DatabaseError(f"{stated:.19} no longer has its digest")
    return content


def check_result(run: sqlite3.Row, spec: Json) -> None:
    if (run["metric"], run["value"]) != primary(spec):
        raise sqlite3.DatabaseError(f"{run['digest']:.19} is listed with another result than its own")


class Stored(NamedTuple):
    slug: str
    extra: Json
    manifest: Json


@intact()
def load(db: Db, digest: str) -> Stored | None:
    row = db.execute("SELECT slug, extra, body FROM manifests WHERE digest = ?", [digest]).fetchone()
    return row and Stored(row["slug"], json.loads(row["extra"]), json.loads(row["body"]))


@intact()
def load_body(db: Db, table: str, key: str | None) -> Json | None:
    """A project or source by slug, or an artifact by digest."""
    column = "digest" if table == "artifacts" else "slug"
    row = db.execute(f"SELECT body FROM {table} WHERE {column} = ?", [key]).fetchone()
    body = row and json.loads(row["body"])
    return check_content(str(key), body) if row and table == "artifacts" else body


def find_run(db: Db, name: str) -> sqlite3.Row:
    """By its id, or by its digest or the start of it, with or without `sha256:` and a closing ellipsis."""
    prefix = name.strip().lower().removeprefix("sha256:").rstrip("….")
    if re.fullmatch("[0-9a-f]{1,64}", prefix):
        query = "SELECT * FROM runs WHERE digest BETWEEN ?1 AND ?1 || 'g' LIMIT 4"
        rows = db.execute(query, [f"sha256:{prefix}"]).fetchall()
    else:
        rows = db.execute("SELECT * FROM runs WHERE uid = ?", [ascii(prefix)[1:-1]]).fetchall()
    if not rows:
        raise NotFound(f"no run {name!r:.80} in the index")
    if len(rows) > 1:
        some = ", ".join(row["digest"][7 : 15 + len(prefix)] for row in rows)
        raise ValueError(f"{name!r} is ambiguous: it starts several digests, among them {some}")
    return rows[0]


@intact()
def related(db: Db, run: str) -> dict[str, Json]:
    """A run's manifest and those behind it, by role. An unknown workload or implementation is left out."""
    found: dict[str, Json] = {}

    def follow(role: str, digest: str) -> None:
        if stored := load(db, digest):
            found[role] = check_content(digest, stored.manifest)

    follow("run", run)
    check_result(db.execute("SELECT * FROM runs WHERE digest = ?", [run]).fetchone(), found["run"]["spec"])
    for role in ("protocol", "environment", "workload", "implementation"):
        follow(role, found["run"]["spec"][f"{role}Digest"])
    if "workload" in found:
        follow("operation", found["workload"]["spec"]["operationSpecDigest"])
    if lost := {"protocol", "environment", "operation" if "workload" in found else "run"} - found.keys():
        raise sqlite3.DatabaseError(f"{run:.19} has lost its {min(lost)}")
    return found
