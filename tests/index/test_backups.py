"""Backups and exports: whole, sound, and never in the place of something better."""

import os
import signal
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from index.made_up import Submission, digest, lines, page, protocol, trace
from index.test_recording import evaluate
from index.test_store import python, sql
from ridgeline.index import store
from ridgeline.index.formats import text_file

both = pytest.mark.parametrize("command", ["export", "backup"])

KILLED_WITH_A_LOG = """
import os, sys
from pathlib import Path
from ridgeline.index import ingest, store
from ridgeline.index.formats import readers

with store.reading(sys.argv[1]):  # as a server's would, this keeps the write in the log
    with store.writing(sys.argv[1]) as db:
        ingest.ingest(db, readers.read([Path(sys.argv[2])]))
    os._exit(0)
"""
KILLED_IN_MID_WRITE = """
import os, sys
from ridgeline.cli import app

os.fsync = lambda descriptor: os.kill(os.getpid(), int(sys.argv[1]))
app(sys.argv[2:])
"""


def add_only_to_the_log(index, content):
    assert python(KILLED_WITH_A_LOG, index.db, index.file(content)).stderr == ""
    assert index.db.with_name(f"{index.db.name}-wal").stat().st_size


def everything(index):
    return [index.json("show", run) for run in index.runs()]


@both
@pytest.mark.parametrize("state", ["no bytes", "no runs", "a failed import"])
def test_an_index_without_runs_never_replaces_a_backup(index, command, state):
    if state == "no bytes":
        index.db.touch()
    elif state == "no runs":
        index.add(protocol())
    else:
        (submission := Submission()).add(10)
        index.refuses(submission | {"workloads": []})
    assert "has no runs" in index.error(command, "-o", backup := index.file("good", "backup"))
    assert backup.read_text() == "good"


def test_a_backup_is_whole_while_the_index_is_in_use(index, other):
    ours, _ = evaluate(index)
    add_only_to_the_log(index, trace())
    backup = index.db.with_name("copies") / "backup"
    with store.writing(index.db) as db:
        db.execute("DELETE FROM boards")  # not committed
        assert "3 runs" in index("backup", "-o", backup).stdout
        db.execute("ROLLBACK").execute("BEGIN")
    other("restore", backup)
    assert everything(other) == everything(index)
    assert other.runs()[ours]["evidence"] == "verified"
    index("backup", "-o", backup)
    assert list(backup.parent.iterdir()) == [backup]


def test_restoring_keeps_the_index_that_it_replaces_with_its_log(index, other):
    index.add(trace(1))
    index("backup", "-o", backup := index.db.with_name("backup"))
    add_only_to_the_log(index, trace(2))
    for number, runs in ((1, 2), (2, 1)):
        other.db = index.db.with_name(f"index.db.replaced-{number}")
        assert str(other.db) in index("restore", backup).stdout
        assert (len(index.runs()), len(other.runs())) == (1, runs)


def test_a_backup_replaces_a_ruined_index_but_not_the_reverse(index, other):
    other.add(trace())
    index.db.write_text("ruined" * 100)
    index("restore", other.db)
    sql(other, "UPDATE arrivals SET measured_here = 1")
    assert f"{other.db} is damaged" in index.error("restore", other.db)
    assert "not a database" in index.error("restore", index.file(trace()))
    assert "the backup itself" in index.error("restore", index.db)
    assert "is sound: 1 run." in index("check").stdout


@both
def test_a_copy_never_replaces_an_index(index, other, command):
    index.add(trace(1)), other.add(trace(2))
    for path in (index.db, f"{index.db}-wal"):
        assert "the index itself" in index.error(command, "-o", path)
    assert "would destroy" in index.error(command, "-o", other.db)
    assert len(other.runs()) == 1


@both
@pytest.mark.parametrize("kind", ["restored", "foreign", "newer backup", "log"])
def test_a_copy_never_replaces_another_database(index, other, command, kind):
    index.add(trace())
    path = other.db
    if kind == "restored":
        index("backup", "-o", backup := index.db.with_name("backup"))
        other("restore", backup)
    elif kind == "foreign":
        sql(other, "CREATE TABLE mine (x)")
    elif kind == "newer backup":
        index("backup", "-o", path)
        sql(other, "PRAGMA user_version = 99")
    else:
        other.add(trace(1))
        add_only_to_the_log(other, trace(2))
        path = path.with_name(f"{path.name}-wal")
    before = path.read_bytes()
    assert "would destroy" in index.error(command, "-o", path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(("call", "turn"), [("fsync", 1), *(("replace", turn) for turn in (1, 2, 3, 4))])
def test_a_failed_restore_leaves_the_index_with_its_log(index, monkeypatch, call, turn, error):
    def failing(*args):
        if next(turns) == turn:
            raise error
        real(*args)

    index.add(trace(1))
    index("backup", "-o", backup := index.db.with_name("backup"))
    add_only_to_the_log(index, trace(2))
    before, real, turns = set(backup.parent.iterdir()), getattr(os, call), count(1)
    monkeypatch.setattr(os, call, failing)
    index("restore", backup, code=2 if isinstance(error, OSError) else 130)
    assert set(backup.parent.iterdir()) == before
    assert len(index.runs()) == 2


def test_copies_need_no_psutil(index):
    index.add(trace())
    code = "import sys; sys.modules['psutil'] = None; from ridgeline.cli import app; app(sys.argv[1:])"
    backup = index.db.with_name("backup")
    for args in (["backup", "-o", backup], ["export", "-o", backup.with_name("export")], ["restore", backup]):
        result = python(code, "index", *args, "--db", index.db)
        assert result.returncode == 0, result.stderr


def test_an_export_never_replaces_a_backup_which_holds_more(index):
    index.add(trace())
    index("backup", "-o", backup := index.db.with_name("backup"))
    assert "would destroy" in index.error("export", "-o", backup)
    assert "regular file" in index.error("backup", "-o", "-")


@both
def test_a_failed_copy_names_its_file_and_keeps_the_last_one(index, monkeypatch, command):
    def full(descriptor):
        raise OSError(28, "No space left")

    index.add(trace())
    monkeypatch.setattr("os.fsync", full)
    assert f"{(backup := index.file('last'))}: No space left" in index.error(command, "-o", backup)
    assert (backup.read_text(), list(backup.parent.glob(".*"))) == ("last", [])


@both
def test_a_private_copy_stays_private(index, command):
    index.add(trace())
    (backup := index.file("")).chmod(0o600)
    index(command, "-o", backup)
    assert (backup.stat().st_mode & 0o777, bool(backup.read_bytes())) == (0o600, True)


@pytest.mark.parametrize(
    ("command", "sign"), [("export", signal.SIGTERM), ("export", signal.SIGKILL), ("backup", signal.SIGHUP)]
)
def test_the_next_copy_clears_what_a_killed_one_left(index, command, sign):
    index.add(trace())
    backup = index.file("last")
    killed = python(KILLED_IN_MID_WRITE, int(sign), "index", command, "-o", backup, "--db", index.db)
    assert (killed.returncode, backup.read_text(), len(list(backup.parent.glob(".*")))) == (-sign, "last", 1)
    (running := backup.with_name(".ridgeline-partial-1-abcdefgh")).mkdir()  # process 1 is always alive
    index("export", "-o", backup.with_name("another name"))
    assert list(backup.parent.glob(".*")) == [running]


def test_an_export_too_large_to_import_is_not_written(index, monkeypatch):
    index.add(trace())
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 1000)
    assert "index backup" in index.error("export", "-o", backup := index.file("last", "big.zst"))
    assert backup.read_text() == "last"


def test_an_export_that_import_would_refuse_is_not_written_whatever_its_checksums(index):
    (submission := Submission()).add(10)
    index.add(submission)
    with store.writing(index.db) as db:
        db.execute("UPDATE projects SET body = replace(body, 'spec', 'spek')")
    for output in (backup := index.file("last"), "-"):
        assert "is damaged" in index.error("export", "-o", output)
    assert backup.read_text() == "last"


def test_an_export_changes_only_verification_and_says_so(index, other):
    measured = evaluate(index)
    (submission := Submission()).add(5, sourceNative={"source": "board"})
    index.add(page(triple := submission["runs"][0], banner="Superseded by a corrected run."))
    said = index("export", "-o", export := index.db.with_name("export")).stderr
    assert "Left out the verification of 2 runs" in said
    assert "Skipped 2 verifications." in other("import", export).stdout
    assert other.json("show", digest(triple))["sourceDetails"] == {"name": "The Board"}
    assert everything(other) == [
        run | {"evidence": "reproducible", "measuredHere": False} if run["digest"] in measured else run
        for run in everything(index)
    ]
    assert "Left out" not in other("export", "-o", "-").stderr


def test_a_source_known_only_by_its_slug_takes_its_name_later(index, other):
    run = (submission := Submission()).add(5, sourceNative={"source": "board"})
    index.add(submission)
    other.add(lines(index.export()))
    other.add({"table": "sources", "row": {"id": "1", "slug": "board", "name": "The Board"}})
    assert other.json("show", run)["sourceDetails"] == {"name": "The Board"}


def test_a_backup_is_a_database_with_no_log(index):
    index.add(trace())
    index("backup", "-o", backup := index.db.with_name("backup"))
    with closing(sqlite3.connect(backup)) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("delete",)
