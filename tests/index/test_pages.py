"""Run pages, as people save them."""

import html
import json
import quopri
import re

import pytest

from index.made_up import Submission, digest, lines, page
from index.test_recording import evaluate
from index.test_web import client

CAPTIONS = {
    "implementation": "project & source",
    "project": "revisionists",
    "revision": "v1",
    "workload": "tokens 2048",
    "comparison key": "sha256:0123456789abcdef…",
    "source": "The Board",
    "external id": "source/7",
}


@pytest.fixture
def triple():
    (submission := Submission()).add(8000)
    return submission["runs"][0]


def as_text(triple, between):
    return (
        "Run 0 · KernelIndex\nRank 4 in its comparison group\nIdentity\n"
        + "".join(f"{caption}{between}{value}\n" for caption, value in CAPTIONS.items())
        + f"{digest(triple)[:30]}…\nCorrectness\nWorkload\ndescription{between}Every case.\nMeasurements\n"
        + f"Canonical manifest\n{json.dumps(triple, indent=2)}\nPublished 2026-08-24\nAll results for Norm →"
    )


def as_html(triple):
    facts = "".join(
        f'<div class="flex"><span>{caption}</span><span>{html.escape(value)}</span></div>'
        for caption, value in CAPTIONS.items()
    )
    return f"""<!-- saved from url=(0023)https://example.invalid -->
        <!DOCTYPE html><html><head><title>Run 0</title><style>p {{ margin: 0 }}</style></head><body>
        <p>Rank 4 in its
          comparison group</p><div>Identity</div>{facts}<p>{digest(triple)[:30]}<!-- -->&hellip;</p>
        <h2>Correctness</h2><h2>Workload</h2><dl><dt>description<dd>Every case.</dl><h2>Measurements</h2>
        <h2><a href="#manifest">Canonical manifest</a></h2><details><summary>Show manifest</summary>
        <pre>{html.escape(json.dumps(triple, indent=2))}</pre></details>
        <span>Published <!-- -->2026-08-24</span><a>All results for <!-- -->Norm<!-- --> →</a>
        <script>push("\nCanonical manifest\n{{}}")</script></body></html>"""


def as_web_archive(triple):
    return (
        'From: <Saved by Blink>\nMIME-Version: 1.0\nContent-Type: multipart/related; boundary="part"\n\n'
        "--part\nContent-Type: text/html\nContent-Transfer-Encoding: quoted-printable\n\n"
        f"{quopri.encodestring(as_html(triple).encode()).decode()}\n--part--\n"
    ).replace("\n", "\r\n")


FORMS = {
    "run together": lambda triple: as_text(triple, ""),
    "separate lines": lambda triple: as_text(triple, "\n"),
    "indented values": lambda triple: as_text(triple, "\n\n    "),
    "tabs": lambda triple: as_text(triple, "\t"),
    "colons": lambda triple: as_text(triple, ": "),
    "html": as_html,
    "web archive": as_web_archive,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_page_says_the_same(index, triple, form):
    index.add(FORMS[form](triple))
    run = index.json("show", digest(triple))
    assert (run["publishedAt"], run["latencyNs"]) == ("2026-08-24T00:00:00.000Z", 8000)
    assert run["savedPage"] == {
        **{key: CAPTIONS[key] for key in ("implementation", "project", "revision", "workload", "source")},
        "comparisonKey": CAPTIONS["comparison key"],
        "description": "Every case.",
        "operation": "Norm",
        "rank": "4",
    }
    assert "digest mismatch" in index.refuses(re.sub("8000", "800", FORMS[form](triple)))


@pytest.mark.parametrize(
    ("banner", "exclusion", "reason"),
    [
        ("Retracted 2026-08-25: the cache (L2): warm", "RETRACTED", "the cache (L2): warm"),
        ("This run has been retracted.", "RETRACTED", "No reason was published."),
        ("Not eligible to rank: RETRACTED", "RETRACTED", "No reason was published."),
        ("Superseded by a corrected run; preserved.", "SUPERSEDED", "No reason was published."),
    ],
)
def test_a_pages_banner_takes_its_run_out_of_the_ranking(index, other, triple, banner, exclusion, reason):
    index.add(page(triple))
    for _ in range(2):
        index.add(page(triple, banner=banner))
    run = index.json("show", digest(triple))
    assert (run["rank"], run["exclusions"]) == (None, [exclusion])
    assert [correction["reason"] for correction in run["corrections"]] == [reason]
    assert f"{exclusion.title()} on " in client(index).get(f"/runs/{digest(triple)}").text
    other.add(lines(index.export()))
    assert other.json("show", digest(triple)) == run


@pytest.mark.parametrize("line", ["Retracted loop", "Supersedes 0123456789ab on 2026-08-25 (CI): retracted"])
def test_other_words_are_no_banner(index, triple, line):
    index.add(page(triple, banner=line).replace("Paged", "Retracted loop"))
    assert index.runs()[digest(triple)]["rank"] == 1


def test_an_unpublished_page_stays_unranked(index, triple):
    index.add(page(triple, banner="Not ranked: unpublished").replace("Published 2026-08-24", "Unpublished"))
    assert index.runs()[digest(triple)]["exclusions"] == ["UNPUBLISHED"]


def test_our_own_pages_import(index, other):
    submission = Submission()
    warm, old, new = (submission.add(ns, f"k{ns}") for ns in (10, 20, 30))
    index.add(submission)
    evaluate(index)
    index("retract", warm, "--reason", "warm cache", "--actor", "nightly job")
    index("supersede", old, new, "--reason", "boosted clocks")
    for name in (runs := index.runs()):
        other.add(client(index).get(f"/runs/{name}").text)
    kept = (
        "group",
        "rank",
        "exclusions",
        "value",
        "implementation",
        "project",
        "revision",
        "operation",
        "workload",
    )
    for name, run in other.runs().items():
        assert [run[key] for key in kept] == [runs[name][key] for key in kept]
    assert other.runs().keys() == runs.keys()
    assert "(nightly job): warm cache\n" in other("show", warm).stdout
    assert "(the index's owner): boosted clocks\n" in other("show", old).stdout
