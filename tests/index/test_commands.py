"""Searching, showing and comparing from the command line."""

import re
import shlex
from pathlib import Path

import pytest

from index.made_up import Submission, trace
from ridgeline.index import find, terminal


@pytest.fixture
def runs(index):
    submission = Submission()
    digests = {
        "fused": submission.add(1000),
        "plain": submission.add(1050, "plain"),
        "short": submission.add(90, "short", tokens=204),
        "grace": submission.add(900, "grace", gpu="NVIDIA GB200", day=9),
        "clock": submission.add(900, "clock", gpu="NVIDIA GB200", timer="clock"),
        "wrong": submission.add(None, "wrong", status="incorrect_numerical"),
    }
    index.add(submission)
    return digests


@pytest.mark.parametrize("sortable", [0, 4000])
@pytest.mark.parametrize(
    ("query", "names"),
    [
        (["FUS"], "fused"),
        (["norm tokens=204"], "short"),
        (["tokens=2048", "gpu:b200"], "fused plain wrong"),
        (['gpu:"NVIDIA GB200"', "hidden=4096"], "clock grace"),
        (["shape:[204, 4096]", "dtype:bfloat16", "layout:contiguous", "arch:sm100", "cuda:13"], "short"),
        (
            ["op:rmsnorm", "family:rmsnorm", "language:triton", "license:MIT", "installable:no", "plain"],
            "plain",
        ),
        (["status:incorrect_numerical"], "wrong"),
        (["GPU:", "GB200", "case: tokens = 2048", "implementation:grace"], "grace"),
        (["cuda:1"], ""),
        (['fused" OR "plain'], ""),
        (["fused'; DROP TABLE runs; --"], ""),
    ],
)
def test_search(index, runs, monkeypatch, sortable, query, names):
    monkeypatch.setattr(find, "_SORTABLE", sortable)
    assert sorted(run["implementation"] for run in index.runs(*query).values()) == names.split()


def test_lists_are_paged_but_json_has_every_match(index):
    submission = Submission()
    digests = [submission.add(ns) for ns in range(1, 61)]
    index.add(submission)
    assert list(index.runs()) == digests
    assert list(index.runs("--limit", 7, "--page", 2)) == digests[7:14]
    second = index("runs", "--page", 2).stdout
    assert re.findall(r"\b[0-9a-f]{12}\b", second) == [digest[7:19] for digest in digests[50:]]
    assert "60 runs; page 2 of 2" in second


def test_runs_without_a_result_follow_the_group_they_were_meant_for(index):
    submission = Submission()
    expected = []
    for tokens in range(1, 9):
        failed = submission.add(None, status="timeout", tokens=tokens)
        expected += [submission.add(5, tokens=tokens), failed]
    index.add(submission)
    assert list(index.runs()) == expected


def test_reruns_on_one_day_show_their_times(index, runs):
    assert "12:00" not in index("runs").stdout
    (submission := Submission()).add(990, observedAt="2026-03-01T12:34:00Z")
    index.add(submission)
    assert "03-01 12:34" in index("runs", "fused").stdout


def test_a_trace_that_took_no_time_is_not_ranked(index):
    index.add([trace(0), trace(0.5)])
    assert [(run["rank"], run["latencyNs"]) for run in index.json("runs")] == [(1, 500_000), (None, None)]


def test_newest_first(index, runs):
    assert next(iter(index.runs("--sort", "newest"))) == runs["grace"]


def test_near_matches_name_the_mismatch(index, runs):
    output = index("runs", "short", "tokens=5").stdout
    assert "No run matches" in output
    assert "tokens=5: it has 204" in output


def test_an_empty_index_says_how_to_fill_it_and_is_not_created(index):
    assert "ridgeline bench" in index("runs").stdout
    assert index.json("runs") == []
    assert not index.db.exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["runs", "gpus:B200"], "no filter 'gpus'"),
        (["runs", "tokens=many"], "whole number"),
        (["runs", "a " * 300], "at most 500"),
        (["show", "0"], "there is no index"),
        (["compare", "0", "1"], "there is no index"),
        (["retract", "0", "--reason", "why"], "there is no index"),
        (["supersede", "0", "1", "--reason", "why"], "there is no index"),
        (["compare", "0", "0", "--fail-if-slower", "nan"], "percentage"),
        (["import", "absent.json"], "absent.json: No such file"),
        (["export", "-o", "backup"], "there is no index"),
        (["backup", "-o", "backup"], "there is no index"),
        (["restore", "absent.db"], "there is no index at absent.db"),
        (["check"], "there is no index"),
        (["rebuild"], "there is no index"),
    ],
)
def test_a_mistake_gets_one_line(index, args, message):
    assert message in index.error(*args)
    assert not index.db.exists()


def test_runs_must_be_named(index, runs):
    assert "no run '%'" in index.error("show", "%")
    assert "2 to 8" in index.error("compare", runs["fused"])


def test_an_export_goes_through_a_pipe_and_appends_to_a_file(index, other, runs):
    with index.start("export", "-o", "-") as source, other.start("import", "-", stdin=source.stdout) as sink:
        assert "Added 6 runs" in sink.stdout.read()
    with (log := index.file("earlier\n")).open("a") as stream:
        index.start("export", "-o", "/dev/stdout", stdout=stream).communicate()
    assert log.read_text() == "earlier\n" + other("export", "-o", "-").stdout


def test_a_table_that_fits_looks_like_one_that_rich_lays_out(capsys):
    header, rows = (">rank", "run", "name", ">result"), [["1", "ab", "融合 é", "5 µs"], ["10", "c", "", "–"]]
    terminal._print_table(terminal._console(), header, rows)
    plain = capsys.readouterr().out
    terminal._print_wrapped(terminal._console(), header, rows)
    assert plain == capsys.readouterr().out != ""


def test_an_ambiguous_prefix_is_refused(index):
    submission = Submission()
    starts = [submission.add(ns)[7] for ns in range(17)]
    index.add(submission)
    assert "ambiguous" in index.error("show", max(starts, key=starts.count))


@pytest.mark.parametrize(
    ("name", "what", "detail"),
    [
        ("short", "workload", "tokens=2048 against rmsnorm, tokens=204"),
        ("clock", "protocol", "measurement.timer is events against clock"),  # its GPU differs too
        ("grace", "environment", "hardware.product is NVIDIA B200 against NVIDIA GB200"),
        ("wrong", "eligibility", "incorrect numerical"),
    ],
)
def test_compare_names_the_first_difference(index, runs, name, what, detail):
    comparison = index.json("compare", runs["fused"], runs["plain"], runs[name])
    assert (comparison["comparable"], comparison["obstacle"]["what"]) == (False, what)
    assert comparison["ratios"] == [None] * 3
    assert runs[name][7:19] in comparison["obstacle"]["detail"]
    assert detail in index("compare", runs["fused"], runs[name], "--fail-if-slower", 1000, code=1).stdout


def test_compare_tells_operations_and_metrics_apart(index, runs):
    mean = (submission := Submission()).add(
        None, timing={"primaryStatistic": "mean", "latencyNs": {"mean": 1}}
    )
    index.add([submission, trace()])
    [traced] = index.runs("mine")
    assert index.json("compare", runs["fused"], mean)["obstacle"]["what"] == "metric"
    assert index.json("compare", runs["fused"], traced)["obstacle"]["what"] == "operation"


def test_the_regression_gate(index, runs):
    pair = runs["fused"][7:17], runs["plain"][7:17]
    assert index.json("compare", *pair)["cases"][0]["ratios"] == [1, 1.05]
    assert "1.05×" in index("compare", *pair, "--fail-if-slower", 5).stdout
    assert pair[1] in index("compare", *pair, "--fail-if-slower", 4.9, code=1).stderr
    index("compare", *pair[::-1], "--fail-if-slower", 0)


def test_imported_text_stays_text_in_a_terminal(index):
    digest = (submission := Submission()).add(10, title="[red]\x1b]0;x\x07 :smile:")
    index.add(submission)
    for args in (["runs"], ["show", digest], ["compare", digest, digest]):
        assert r"[red]\x1b]0;x\x07 :smile:" in index(*args).stdout


def test_the_manuals_commands_run(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    submission = Submission()
    names = {
        "BASE": submission.add(100),
        "NEW": submission.add(99),
        "RUN": submission.add(98),
        "OLD": submission.add(97),
    }
    index.file(submission, "submission.yaml"), index.file(trace(), "traces.jsonl")
    manual = (Path(__file__).parents[2] / "docs/index.md").read_text()
    commands = [
        shlex.split(line, comments=True)[2:] for line in re.findall("^ridgeline index .*", manual, re.M)
    ]
    assert len(commands) > 8
    for command in commands:
        if command[0] != "serve":
            index(*(names.get(word, word) for word in command))
