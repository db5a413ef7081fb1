"""The JSON API. It returns the queries' results as they are."""

from typing import Annotated

from fastapi import APIRouter, Body, Query, Request

from .. import compare, corrections, details, find, groups, lookup, store, views
from ..digests import Json

router = APIRouter(prefix="/api")

PageNumber = Annotated[int, Query(ge=1, le=views.MAX_PAGE)]
PageSize = Annotated[int, Query(ge=1, le=200)]


def site(request: Request) -> str:
    return str(request.base_url).rstrip("/")


@router.get("/runs")
def search_runs(
    request: Request,
    q: str = "",
    sort: find.Order = "name",
    page: PageNumber = 1,
    limit: PageSize = views.PAGE_SIZE,
) -> views.Matches:
    """Search the runs by words, axes and filters."""
    with store.reading(request.app.state.db) as db:
        return find.search(db, q, sort, page, limit)


@router.get("/runs/{run}")
def show_run(request: Request, run: str) -> views.Details:
    """One run with its manifests, by digest, digest prefix or id."""
    with store.reading(request.app.state.db) as db:
        return details.details(db, run, site(request))


@router.get("/groups/{group}")
def leaderboard(
    request: Request, group: str, page: PageNumber = 1, limit: PageSize = views.PAGE_SIZE
) -> views.Leaderboard:
    """A comparison group's runs, best first, by its id or comparison key."""
    with store.reading(request.app.state.db) as db:
        return groups.leaderboard(db, group, page, limit)


@router.get("/groups/{group}/history")
def record_history(
    request: Request, group: str, page: PageNumber = 1, limit: PageSize = views.PAGE_SIZE
) -> views.History:
    """A comparison group's record events, newest first."""
    with store.reading(request.app.state.db) as db:
        return groups.history(db, group, page, limit)


@router.get("/compare")
def compare_runs(request: Request, run: Annotated[list[str], Query()]) -> views.Comparison:
    """Compare 2 to 8 runs with the first of them."""
    with store.reading(request.app.state.db) as db:
        return compare.compare(db, run)


@router.get("/artifacts/{digest}")
def artifact(request: Request, digest: str) -> Json:
    """A run's samples, case by case."""
    with store.reading(request.app.state.db) as db:
        if body := lookup.load_body(db, "artifacts", digest):
            return body
    raise lookup.NotFound(f"no artifact {digest!r:.80} in the index")


@router.post("/runs/{run}/attestations", status_code=201)
def attest(request: Request, run: str, attestation: corrections.Attestation) -> dict[str, str]:
    """Add a reproduction or a note. It changes neither rank nor evidence."""
    with store.writing(request.app.state.db) as db:
        return {"id": corrections.write_note(db, run, "attestation", dict(attestation))}


@router.post("/runs/{run}/issues", status_code=201)
def report_issue(request: Request, run: str, issue: corrections.Issue) -> dict[str, str]:
    """Report an issue with a run."""
    with store.writing(request.app.state.db) as db:
        return {"id": corrections.write_note(db, run, "issue", dict(issue))}


@router.post("/issues/{issue}")
def close_issue(
    request: Request, issue: str, state: Annotated[corrections.Resolution, Body(embed=True)]
) -> dict[str, str]:
    """Resolve or dismiss an open issue."""
    with store.writing(request.app.state.db) as db:
        return {"run": corrections.close_issue(db, issue, state), "state": state}
