"""A damaged index gives the right value or a refusal, and what is derived can be rebuilt."""

import random
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from index.conftest import Index
from index.made_up import Submission, trace
from index.test_recording import evaluate
from index.test_store import sql
from ridgeline.index import corrections, details, find, groups, schema, store


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """With a row in every table."""
    index = Index(tmp_path_factory.mktemp("sound") / "index.db")
    submission = Submission()
    warm, kept = submission.add(10, interval=(9, 11)), submission.add(20, day=2)
    index.add(submission)
    evaluate(index)
    index("retract", warm, "--reason", "warm cache")
    with store.writing(index.db) as db:
        corrections.write_note(db, kept, "issue", {"kind": "other", "text": "Which clocks?"})
    return index


@pytest.fixture
def index(index, sound):
    shutil.copy(sound.db, index.db)
    return index


def answers(index, runs):
    """To each question that isn't refused."""
    found = {}
    for run in runs.values():
        for ask, name in (
            (details.details, "digest"),
            (groups.leaderboard, "group"),
            (groups.history, "group"),
        ):
            with suppress(ValueError), store.reading(index.db) as db:
                found[ask, run[name]] = ask(db, run[name])
    return found


def flip(index, table, column):
    """One bit of one value."""
    [(rowid, value)] = sql(index, f"SELECT rowid, {column} FROM {table} WHERE {column} <> '' LIMIT 1")
    if isinstance(value, str):
        middle = len(value) // 2
        value = value[:middle] + chr(ord(value[middle]) ^ 1) + value[middle + 1 :]
    with closing(sqlite3.connect(index.db, isolation_level=None)) as db:
        db.execute("PRAGMA ignore_check_constraints = ON")
        db.execute(
            f"UPDATE {table} SET {column} = ? WHERE rowid = ?",
            [value if isinstance(value, str) else value ^ 64, rowid],
        )


@pytest.mark.parametrize("table", schema.ORIGINAL_TABLES)
def test_a_damaged_record_is_never_copied_and_a_rebuild_sets_it_aside(index, sound, table):
    backup = index.file("last")
    for column in schema.columns()[table]:
        shutil.copy(sound.db, index.db)
        flip(index, table, column)
        for args in (["export", "-o", backup], ["backup", "-o", backup], ["check"]):
            assert f"{index.db} is damaged" in index.error(*args)
        damaged, kept = sql(index, f"SELECT * FROM {table}"), Index(index.db.with_name("index.db.damaged-1"))
        assert f"kept in {kept.db}:" in index("rebuild").stderr
        assert sql(kept, f"SELECT * FROM {table}") == damaged
        kept.db.unlink()
        assert f"is sound: {len(index.runs())} run" in index("check").stdout
        assert len(index.runs()) == 4 or table == "manifests"
        index("export", "-o", "-")
    assert backup.read_text() == "last"


@pytest.mark.parametrize(
    "kind", ["Operation", "Workload", "Implementation", "Protocol", "Environment", "Run"]
)
def test_a_damaged_manifest_takes_only_the_runs_that_need_it_and_an_import_mends_it(index, sound, kind):
    sound("export", "-o", export := index.db.with_name("export"))
    [(digest,)] = sql(
        index, f"SELECT digest FROM manifests WHERE kind LIKE '%{kind}%' ORDER BY rowid LIMIT 1"
    )
    sql(index, f"UPDATE manifests SET body = CAST(x'ff' AS TEXT) WHERE digest = '{digest}'")
    said = index("rebuild").stderr
    assert f"({digest[7:19]}) is damaged" in said
    lost = sound.runs().keys() - index.runs().keys()
    assert len(lost) == {"Protocol": 2, "Environment": 2, "Run": 1}.get(kind, 0)
    assert all(run[7:19] in said for run in lost)
    assert f"is sound: {4 - len(lost)} runs" in index("check").stdout
    assert all(index.json("show", run) for run in index.runs())
    index("backup", "-o", index.db.with_name("backup"))
    index("export", "-o", "-")
    index("import", export)
    assert answers(index, sound.runs()) == answers(sound, sound.runs())


def test_a_note_whose_key_changed_on_disk_is_set_aside_and_nothing_else(index, sound):
    [(note,)] = sql(index, "SELECT id FROM notes")
    row = f"{note}sha256:".encode()
    index.db.write_bytes(index.db.read_bytes().replace(row, b"z" + row[1:]))
    assert f"issue z{note[1:]} on run" in index("rebuild").stderr
    assert (index.runs(), sql(index, "SELECT * FROM notes")) == (sound.runs(), [])
    assert index("rebuild").stderr == ""
    assert [file.name for file in index.db.parent.iterdir() if file != index.db] == ["index.db.damaged-1"]


def test_nothing_is_set_aside_unless_it_can_be_kept(index, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left")

    flip(index, "notes", "body")
    monkeypatch.setattr("os.fsync", full)
    assert "No space left" in index.error("rebuild")
    assert len(sql(index, "SELECT * FROM notes")) == 1


@pytest.mark.parametrize("table", schema.DERIVED_TABLES)
def test_damage_to_what_is_derived_is_refused_found_and_rebuilt(index, sound, table):
    runs = sound.runs()
    right = answers(sound, runs)
    for column in schema.columns()[table]:
        flip(index, table, column)
        given = answers(index, runs)
        assert given.items() < right.items(), column
        assert "ridgeline index rebuild" in index.error("check")
        index("rebuild")
    assert (answers(index, runs), index.runs()) == (right, runs)
    assert "is sound: 4 runs" in index("check").stdout


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE manifests SET body = replace(body, 'fused', 'fuses')",
        "UPDATE notes SET body = replace(body, 'clocks', 'blocks')",
        "UPDATE corrections SET reason = 'warm cachd'",
        "UPDATE sources SET body = replace(body, 'Ridge', 'Ridgd')",
        "UPDATE artifacts SET body = replace(body, 'passed', 'pasted')",
        "DELETE FROM manifests WHERE kind = 'BenchmarkProtocol'",
        "ALTER TABLE notes RENAME state TO stata",
    ],
)
def test_a_damaged_record_is_not_shown(index, sound, damage):
    sql(index, damage)
    assert answers(index, sound.runs()).items() < answers(sound, sound.runs()).items()


@pytest.mark.parametrize(
    "name", ["runs_by_group", "records", "runs_by_name", "corrections_by_group", "notes_by_run"]
)
def test_a_row_that_an_sql_index_has_lost_is_missed(index, sound, name):
    runs = sound.runs()
    [(page,)], [(size,)] = (
        sql(index, query)
        for query in (f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'", "PRAGMA page_size")
    )
    data = bytearray(index.db.read_bytes())
    data[(page - 1) * size + 4] -= 1  # the page's count of entries
    index.db.write_bytes(data)
    if name == "runs_by_name":
        assert "is damaged" in index.error("runs")
    else:
        assert answers(index, runs).items() < answers(sound, runs).items()


def test_a_list_is_checked_too(index):
    sql(index, "UPDATE runs SET labels = replace(labels, 'fused', 'fuses')")
    assert "is damaged" in index.error("runs")


def test_lost_search_terms_are_found_and_rebuilt(index):
    sql(index, "UPDATE search SET terms = replace(terms, 'fused', 'fuses')")
    assert "don't follow from its records" in index.error("check")
    index("rebuild")
    assert len(index.runs("fused")) == 2


def test_a_write_never_passes_damage_off_as_sound(index):
    sql(index, "UPDATE notes SET body = replace(body, 'clocks', 'blocks')")
    with store.writing(index.db) as db:
        db.execute("UPDATE notes SET state = 'resolved'")
    assert "is damaged" in index.error("check")


def test_an_import_that_meets_damage_names_it(index):
    index.add(trace())
    sql(index, "UPDATE manifests SET body = replace(body, 'tensors', 'tensort')")
    assert "is damaged" in index.refuses(trace(2))


def test_random_damage_to_the_file_is_named_or_changes_no_answer(index, sound):
    runs, data, rng = sound.runs(), sound.db.read_bytes(), random.Random(0)
    right, export = answers(sound, runs), sound("export", "-o", "-").stdout
    used = [at for at, byte in enumerate(data) if byte]
    for _ in range(40):
        at = rng.choice(used)
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        index.db.write_bytes(rng.choice([flipped, flipped, flipped, data[:at]]))
        assert answers(index, runs).items() <= right.items()
        with suppress(ValueError), store.reading(index.db) as db:
            assert all(run == runs[run["digest"]] for run in find.every(db, ""))
        result = index("export", "-o", "-", code=None)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) in ((0, export, 2), (2, "", 1))
