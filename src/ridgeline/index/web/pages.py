"""The HTML pages, from the same queries as the API."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, Form, Query, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader

from .. import compare, corrections, details, display, find, groups, listing, lookup, store, terms
from . import charts
from .api import PageNumber, site

router = APIRouter(include_in_schema=False)

Field = Annotated[str, Form()]
MAX_ROWS = 300  # of a table that isn't paged; the JSON has them all


def _words(name: str) -> str:
    """`maxAbsoluteError`, `could_not_reproduce` or `hardware.formFactor` as a caption."""
    name = re.sub(r"^((hardware|software|libraries|measurement|settings|devicePolicy)\.)+|\.name$", "", name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[_.]", " ", name).lower()


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    display=display,
    title_of=listing.title,
    filters=terms.FILTERS,
    max_rows=MAX_ROWS,
    attestation_kinds=get_args(corrections.AttestationKind),
    issue_kinds=get_args(corrections.IssueKind),
)
_templates.filters.update(
    short=display.short,
    duration=display.duration,
    times=display.times,
    leaves=lambda value: list(display.flattened(value)),
    counted=display.counted,
    words=_words,
    pretty=lambda value: json.dumps(value, indent=2, ensure_ascii=False),
)


def compile_templates() -> None:
    """So that the first visitor doesn't wait for it."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(request: Request, template: str, status: int = 200, **context: Any) -> Response:
    def link(**changes: Any) -> str:
        return "?" + urlencode({**request.query_params, **changes})

    writable = request.app.state.access.writable
    return HTMLResponse(
        _templates.get_template(template).render(context, link=link, writable=writable), status
    )


@router.get("/")
def search_page(
    request: Request, q: str = "", sort: find.Order | None = None, page: PageNumber = 1
) -> Response:
    order = sort or ("name" if q.strip() else "newest")
    with store.reading(request.app.state.db) as db:
        if re.fullmatch(r"(sha256:)?[0-9a-f-]{8,}…?", q.strip()):
            with suppress(ValueError):
                return RedirectResponse(f"/runs/{lookup.find_run(db, q)['digest']}", 303)
        context: dict[str, Any] = {"q": q, "order": order, "empty": not find.count(db)}
        try:
            return render(request, "search.html", matches=find.search(db, q, order, page), **context)
        except ValueError as error:
            return render(request, "search.html", 400, error=str(error), **context)


@router.get("/groups/{group}")
def group_page(request: Request, group: str, page: PageNumber = 1, history: PageNumber = 1) -> Response:
    with store.reading(request.app.state.db) as db:
        board, events = groups.leaderboard(db, group, page), groups.history(db, group, history)
    return render(request, "group.html", board=board, history=events, chart=charts.steps(events["events"]))


@router.get("/compare")
def compare_page(request: Request, run: Annotated[list[str] | None, Query()] = None) -> Response:
    names = [name for entry in run or [] for name in entry.replace(",", " ").split()]
    if not names:
        return render(request, "compare.html", names=names)
    with store.reading(request.app.state.db) as db:
        try:
            comparison = compare.compare(db, names)
        except ValueError as error:
            return render(request, "compare.html", 400, names=names, error=str(error))
    names = [display.short(each["digest"]) for each in comparison["runs"]]
    return render(
        request, "compare.html", names=names, comparison=comparison, bars=charts.bars(comparison["cases"])
    )


def _run_page(request: Request, run: str, status: int = 200, **context: Any) -> Response:
    with store.reading(request.app.state.db) as db:
        found = details.details(db, run, site(request))
    return render(request, "run.html", status, run=found, **context)


@router.get("/runs/{run}")
def run_page(request: Request, run: str) -> Response:
    return _run_page(request, run)


def _submit(request: Request, run: str, note_type: str, typed: dict[str, str]) -> Response:
    """A refused form comes back filled in."""
    fields: dict[str, Any] = {key: text.replace("\r\n", "\n").strip() for key, text in typed.items()}
    if re.fullmatch("[0-9]{1,16}", fields.get("latencyNs", "")):
        fields["latencyNs"] = int(fields["latencyNs"])
    try:
        with store.writing(request.app.state.db) as db:
            corrections.write_note(
                db, run, note_type, {key: item for key, item in fields.items() if item != ""}
            )
            digest = lookup.find_run(db, run)["digest"]
    except ValueError as error:
        return _run_page(request, run, 400, refused={"form": note_type, "error": str(error), "typed": typed})
    return RedirectResponse(f"/runs/{digest}#{note_type}s", 303)


@router.post("/runs/{run}/attestations")
def attest(
    request: Request,
    run: str,
    kind: Field = "",
    text: Field = "",
    link: Field = "",
    latency: Field = "",
    environment: Field = "",
) -> Response:
    typed = {"kind": kind, "text": text, "link": link, "latencyNs": latency, "environment": environment}
    return _submit(request, run, "attestation", typed)


@router.post("/runs/{run}/issues")
def report_issue(request: Request, run: str, kind: Field = "", text: Field = "") -> Response:
    return _submit(request, run, "issue", {"kind": kind, "text": text})


@router.post("/issues/{issue}")
def close_issue(request: Request, issue: str, state: Annotated[corrections.Resolution, Form()]) -> Response:
    with store.writing(request.app.state.db) as db:
        digest = corrections.close_issue(db, issue, state)
    return RedirectResponse(f"/runs/{digest}#issues", 303)


@router.get("/api")
def api_page(request: Request) -> Response:
    return render(request, "api.html", paths=request.app.openapi()["paths"])
