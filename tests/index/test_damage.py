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
def test_a_damaged_record_is_never_copied_or_built_on(index, sound, table):
    backup = index.file("last")
    for column in schema.columns()[table]:
        shutil.copy(sound.db, index.db)
        flip(index, table, column)
        for args in (["export", "-o", backup], ["backup", "-o", backup], ["check"], ["rebuild"]):
            assert f"{index.db} is damaged" in index.error(*args)
    assert backup.read_text() == "last"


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
