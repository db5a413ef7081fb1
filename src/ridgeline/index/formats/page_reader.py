"""Reads the text of a run's page, KernelIndex's or ours."""

import re
from datetime import date
from itertools import dropwhile, takewhile

from ..bundle import NO_REASON, THE_SOURCE, Bundle, Correction
from ..documents import MAX_YAML_CHARS, json_value, located

# A page's captions by section, each with the key that its value is kept under, or None to skip it.
# They give names to what the page's manifest has only digests for.
_CAPTIONS: dict[str, dict[str, str | None]] = {
    "Identity": {
        "implementation": "implementation",
        "project": "project",
        "revision": "revision",
        "workload": "workload",
        "source": "source",
        "comparison key": "comparisonKey",
        **dict.fromkeys(["language", "licence", "external id", "repository", "credit", "evidence", "digest"]),
    },
    "Workload": {
        "definition comparator": "comparator",
        "comparator": "comparator",
        "description": "description",
    },
}
_SECTIONS = {*_CAPTIONS, "Correctness", "Measurements", "Canonical manifest"}
_HEADING = re.compile(r"(?:^|[\r\n])[^\S\r\n]*Canonical manifest[^\S\r\n]*(?:$|[\r\n])")
_DIGEST = re.compile("sha256:[0-9a-f]+")
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|\xa0')
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_UNRANKED = re.compile(r"Not (?:ranked|eligible to rank):(.*)")
# "Retracted 2026-08-25: why", or ours: "Superseded by 0123456789ab on 2026-08-25 (who): why".
_BANNER = re.compile(
    rf"\W*(?:this run \w+ (?:been )?)?(?P<what>retracted|superseded)\b(?: by [0-9a-f]{{12}})?"
    rf"(?: (?:on )?(?P<day>{_DATE}))?(?: \((?P<actor>.{{1,200}}?)\)(?=:))?(?::\s*(?P<reason>.*))?",
    re.IGNORECASE,
)


def is_page(content: str) -> bool:
    return len(content) <= MAX_YAML_CHARS and bool(_HEADING.search(content))


def read_page(bundle: Bundle, content: str) -> None:
    heading = _HEADING.search(content)
    start = content.find("{", heading.end()) if heading else -1
    if start < 0:
        raise ValueError('the page lacks its manifest; open "Show manifest" before saving it')
    # Browsers copy spaces as no-break ones. Inside a string, one may be part of what was hashed.
    content = content[:start] + _STRING_OR_SPACE.sub(lambda found: found[1] or " ", content[start:])
    with located("the page's manifest is not valid JSON"):
        triple, end = json_value(content, start)
    if _HEADING.search(content, end):
        raise ValueError("it holds several pages; give each as a file of its own")
    if bundle.skip_serving(triple):
        return

    lines = [" ".join(line.split()) for line in content[:start].splitlines() if line.strip()]
    top = list(takewhile(lambda line: line not in _SECTIONS, lines))
    footer = " ".join(content[end:].split())
    page = _captioned(lines)
    if operation := re.search(r"All results for (.{1,200}?) ?→", footer):
        page["operation"] = operation[1]
    if rank := re.search(r"Rank ([0-9]{1,9}) in its comparison group", " ".join(top)):
        page["rank"] = rank[1]
    known = len(bundle.runs)
    run = bundle.add_triple(triple, page=page)
    _check_digest(run, lines, page.get("comparisonKey", ""))

    arrival = bundle.runs[run]
    arrival.partial = True
    if key_start := _DIGEST.match(page.get("comparisonKey", "")):
        arrival.comparison_key = arrival.comparison_key or key_start[0]
    exclusions = " ".join(found[1] for found in map(_UNRANKED.match, top) if found).lower()
    if published := re.search(f"Published ({_DATE})", footer):
        with located("the date published"):
            arrival.published = _midnight(published[1])
    elif "unpublished" in exclusions and len(bundle.runs) > known:
        arrival.published = None
    # The page's title is the implementation's name, which may be any words.
    notices = [line for line in top if line.partition(" · ")[0] != page.get("implementation")]
    for action, word in (("retract", "retracted"), ("supersede", "superseded")):
        banners = (found for found in map(_BANNER.match, notices) if found and found["what"].lower() == word)
        if (banner := next(banners, None)) or word in exclusions:
            bundle.corrections.append(_correction(run, action, banner, bundle.created))


def _captioned(lines: list[str]) -> dict[str, str]:
    """A value may be run into its caption, follow it after a space or colon, or have the next line."""
    page: dict[str, str] = {}
    for heading, captions in _CAPTIONS.items():
        rest = list(dropwhile(heading.__ne__, lines))[1:]
        section = takewhile(lambda line: line not in _SECTIONS, rest)
        for line in section:
            if caption := next(filter(line.startswith, captions), None):
                value = line.removeprefix(caption).lstrip(": ") or next(section, "")
                if (key := captions[caption]) and value:
                    page.setdefault(key, value[:500])
    if key_start := re.match("sha256:[0-9a-f]+(…|[.]{3})?", page.pop("comparisonKey", "")):
        page["comparisonKey"] = key_start[0]  # without any remark after it
    return page


def _check_digest(run: str, lines: list[str], comparison_key: str) -> None:
    for line in takewhile("Correctness".__ne__, lines):
        printed = _DIGEST.match(line.removeprefix("digest").lstrip(": "))
        if printed and not comparison_key.startswith(printed[0]):
            if not run.startswith(printed[0]):
                raise ValueError(
                    f"digest mismatch: the page prints {printed[0]}…, but its manifest gives {run}"
                )
            return


def _correction(run: str, action: str, banner: re.Match[str] | None, now: str) -> Correction:
    """A page doesn't give the full digest of a run that supersedes its own."""
    said = banner.groupdict() if banner else {}
    with located("the date in the page's banner"):
        at = _midnight(said["day"]) if said.get("day") else now
    reason = (said.get("reason") or "").removesuffix("See that run →").strip()[:2000]
    return Correction(run, action, None, reason or NO_REASON, said.get("actor") or THE_SOURCE, at)


def _midnight(day: str) -> str:
    return f"{date.fromisoformat(day)}T00:00:00.000Z"
