"""What people add to a run: retractions, supersessions, attestations and issue reports."""

import sqlite3
import uuid
from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import ConfigDict, Field, StringConstraints, with_config

from . import display, views
from .bundle import Correction, Note
from .digests import Json, row_id, timestamp
from .documents import located
from .ingest import add_correction, add_note
from .lookup import NotFound, find_run, related
from .manifests import DURATION, URL
from .ranking import rerank
from .schema import Db
from .validation import Shape

AttestationKind = Literal["reproduced", "could_not_reproduce", "environment_note", "regression_observed"]
IssueKind = Literal["incorrect_result", "wrong_attribution", "license_issue", "comparability", "other"]
Resolution = Literal["resolved", "dismissed"]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


@with_config(ConfigDict(extra="forbid", strict=True))
class Attestation(TypedDict):
    kind: AttestationKind
    text: Annotated[Text, Field(max_length=2000)]
    link: NotRequired[URL]  # type: ignore[valid-type]
    latencyNs: NotRequired[DURATION]
    environment: NotRequired[Annotated[Text, Field(max_length=500)]]


@with_config(ConfigDict(extra="forbid", strict=True))
class Issue(TypedDict):
    kind: IssueKind
    text: Annotated[Text, Field(max_length=4000)]


NOTE_SHAPES = {"attestation": Shape(Attestation), "issue": Shape(Issue)}
_REASON = Shape(Annotated[Text, Field(max_length=2000)])
_ACTOR = Shape(Annotated[Text, Field(max_length=200)])
DEFAULT_ACTOR = "the index's owner"


def _correction(run: str, action: str, successor: str | None, reason: str, actor: str | None) -> Correction:
    with located("reason"):
        reason = _REASON(reason)
    with located("actor"):
        actor = _ACTOR(actor or DEFAULT_ACTOR)
    return Correction(run, action, successor, reason, str(actor), timestamp())


def retract(db: Db, name: str, reason: str, actor: str | None = None) -> str:
    """Take a run out of the rankings for good. Returns its digest."""
    run = find_run(db, name, to_change=True)
    query = """SELECT digest FROM runs WHERE grp = ? AND rank IS NOT NULL AND id != ?
               ORDER BY value, observed, uid LIMIT 1"""
    leader = db.execute(query, [run["grp"], run["id"]]).fetchone()
    correction = _correction(run["digest"], "retract", leader and leader[0], reason, actor)
    if not add_correction(db, correction, run["grp"]):
        raise ValueError(f"run {name} is already retracted")
    rerank(db, run["grp"])
    return run["digest"]


def supersede(db: Db, original: str, correcting: str, reason: str, actor: str | None = None) -> str:
    """Replace a run by the one that corrects it. Returns the original's digest."""
    old, new = (find_run(db, name, to_change=True) for name in (original, correcting))
    if old["id"] == new["id"]:
        raise ValueError("a run can't supersede itself")
    if "SUPERSEDED" in old["exclusions"]:
        raise ValueError(f"run {original} is already superseded")
    for exclusion in ("UNPUBLISHED", "RETRACTED", "SUPERSEDED"):
        if exclusion in new["exclusions"]:
            raise ValueError(f"run {correcting} is itself {exclusion.lower()}")
    _check_replacement(db, old, new)
    correction = _correction(old["digest"], "supersede", new["digest"], reason, actor)
    if not add_correction(db, correction, old["grp"]):
        raise ValueError(f"run {correcting} already supersedes another run")
    rerank(db, old["grp"])
    return old["digest"]


def _check_replacement(db: Db, old: sqlite3.Row, new: sqlite3.Row) -> None:
    """The new run needs the old one's workload and hardware. Its code, protocol and software may differ."""
    first, second = views.runs(db, [old["id"], new["id"]])
    refusal = f"run {display.short(new['digest'])} can't supersede {display.short(old['digest'])}"
    advice = "to take a run out without a replacement, retract it"
    if new["rank"] is None:
        raise ValueError(f"{refusal}: it has no ranked result ({display.exclusions(second)}); {advice}")
    if old["workload"] != new["workload"]:
        labels = " against ".join(f"{run['operation']}, {run['workload']}" for run in (second, first))
        raise ValueError(f"{refusal}: it has another workload ({labels}); {advice}")
    was, now = (
        related(db, run["digest"])["environment"]["spec"]["hardware"]["product"] for run in (old, new)
    )
    if was != now:
        raise ValueError(f"{refusal}: it ran on {now}, not {was}; {advice}")


def write_note(db: Db, name: str, note_type: str, fields: Json) -> str:
    """Add an attestation or an issue report, neither of which touches rank or evidence. Returns its id."""
    run, body, at = find_run(db, name, to_change=True), NOTE_SHAPES[note_type](fields), timestamp()
    state = "open" if note_type == "issue" else None
    note = Note(row_id(uuid.uuid4().hex, at), run["digest"], note_type, body, state, at)
    add_note(db, note)
    return note.id


def close_issue(db: Db, issue_id: str, state: Resolution) -> str:
    """Returns the digest of the run that it is about."""
    issue = db.execute("SELECT run, state FROM notes WHERE id = ? AND type = 'issue'", [issue_id]).fetchone()
    if issue is None:
        raise NotFound(f"no issue {issue_id!r:.80} in the index")
    if issue["state"] != "open":
        raise ValueError(f"that issue is already {issue['state']}")
    db.execute("UPDATE notes SET state = ? WHERE id = ?", [state, issue_id])
    return issue["run"]
