"""Finds runs by words, axis bindings (`tokens=2048`, `case:tokens=2048`) and filters (`gpu:B200`)."""

import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from . import details, terms, views
from .lookup import related
from .schema import Db

MAX_QUERY_CHARS = 500
MAX_TERMS = 24
MAX_NEAR = 10

Order = Literal["name", "newest"]

_ORDERS = {
    "name": ("runs_by_name", "sort_key, position"),
    "newest": ("runs_by_time", "observed DESC, uid DESC"),
}
# With more matches than this, walking an index in order beats sorting them.
_SORTABLE = 4000


@dataclass
class Condition:
    """A filter or an axis binding."""

    typed: str
    terms: list[str]
    prefix: str  # starts every term about this filter or axis, whatever its value
    in_suite: str | None = None  # for an axis, the term of a suite that has a case of that size
    accepts_suites: bool = False

    def holds(self, has: set[str]) -> bool:
        return has.issuperset(self.terms) or (self.accepts_suites and self.in_suite in has)


@dataclass
class Query:
    words: list[str] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)

    def expression(self, *, without: Condition | None = None, suites: bool = False) -> str:
        # Words match by their start, but numbers only whole: 12 must not find 128.
        parts = [f'"{word}"' + "*" * (len(word) > 2 and not word[-1].isdigit()) for word in self.words]
        for condition in self.conditions:
            if condition is without:
                continue
            if condition.in_suite and (suites or condition.accepts_suites):
                parts.append(f'("{condition.terms[0]}" OR "{condition.in_suite}")')
            else:
                parts += [f'"{term}"' for term in condition.terms]
        return " AND ".join(dict.fromkeys(parts))

    def exact_axes(self) -> list[Condition]:
        return [each for each in self.conditions if each.in_suite and not each.accepts_suites]

    def suites_expression(self) -> str:
        """Finds the suites that would match if the query's axes had `case:` before them."""
        cases = " OR ".join(f'"{each.in_suite}"' for each in self.exact_axes())
        return cases and f"({cases}) AND {self.expression(suites=True)}"


def _split(text: str) -> list[str]:
    """Splits a query at spaces, except around `=`, after a colon, and inside quotes or brackets."""
    text = re.sub(rf"(?i)\b(case|{'|'.join(terms.FILTERS)}):\s+", r"\1:", re.sub(r"\s*=\s*", "=", text))
    return re.findall(r'(?:"[^"]*"|\[[^\]]*\]|\S)+', text)


def parse(text: str) -> Query:
    if len(text) > MAX_QUERY_CHARS:
        raise ValueError(f"a query may have at most {MAX_QUERY_CHARS} characters")
    query = Query()
    for typed in _split(text):
        if binding := re.fullmatch(r"(case:)?([a-z]\w*)=(.*?),?", typed, re.ASCII | re.IGNORECASE):
            name, value = binding[2].lower(), binding[3]
            if not re.fullmatch("-?[0-9]+", value):
                raise ValueError(f"an axis takes a whole number, as in tokens=2048; got {typed!r}")
            term, in_suite = (terms.axis_term(name, int(value), in_suite=flag) for flag in (False, True))
            prefix = terms.axis_term(name, "")
            query.conditions.append(Condition(typed, [term], prefix, in_suite, bool(binding[1])))
        elif pair := re.fullmatch(r"([A-Za-z]+):(.+)", typed):
            if (key := pair[1].lower()) not in terms.FILTERS:
                raise ValueError(f"no filter {key!r}; choose from {', '.join(terms.FILTERS)}")
            if not (wanted := terms.filter_terms(key, pair[2].strip('"'))):
                raise ValueError(f"the filter {typed!r} has no usable value")
            query.conditions.append(Condition(typed, wanted, f":{key}:"))
        else:
            query.words += terms.words(typed)
    if len(query.words) + sum(len(condition.terms) for condition in query.conditions) > MAX_TERMS:
        raise ValueError(f"a query may have at most {MAX_TERMS} terms")
    if text.strip() and not query.expression():
        raise ValueError("the query has no word, axis or filter")
    return query


def count(db: Db) -> int:
    return db.execute("SELECT coalesce(max(id), 0) FROM runs").fetchone()[0]  # none is ever deleted


def _find(db: Db, query: Query, order: Order, limit: int = -1, offset: int = 0) -> tuple[int, list[int]]:
    """How many runs match, and a slice of their row ids."""
    total, matches = count(db), None
    if expression := query.expression():
        # Matching is the costly part, so one pass serves both the count and the slice.
        select = "SELECT count(*), json_group_array(rowid) FROM search WHERE search MATCH ?"
        total, matches = db.execute(select, [expression]).fetchone()
    index, columns = _ORDERS[order]
    matching = "id IN (SELECT value FROM json_each(:matches))"
    if total == count(db):
        source = f"INDEXED BY {index}"
    elif total > _SORTABLE:
        source = f"INDEXED BY {index} WHERE +{matching}"
    else:
        source = f"NOT INDEXED WHERE {matching}"
    select = f"SELECT id FROM runs {source} ORDER BY {columns} LIMIT :limit OFFSET :offset"
    ids = [row[0] for row in db.execute(select, {"matches": matches, "limit": limit, "offset": offset})]
    if len(set(ids)) != len(range(total)[offset : None if limit < 0 else offset + limit]):
        raise sqlite3.DatabaseError("a list of its runs is incomplete")
    return total, ids


def every(db: Db, text: str, order: Order = "name") -> Iterator[views.Run]:
    return views.runs(db, _find(db, parse(text), order)[1])


def search(
    db: Db, text: str = "", order: Order = "name", page: int = 1, size: int = views.PAGE_SIZE
) -> views.Matches:
    """A page of matches, by default a group at a time and best first. If that is all, near matches too."""
    query = parse(text)
    total, ids = _find(db, query, order, size, (page - 1) * size)
    near = _near(db, query, loosen=not total) if page == 1 and total <= size else []
    wider = with_suites(db, text) if page == 1 else None
    runs = list(views.runs(db, ids))
    return {**views.paged(total, page, size), "runs": runs, "near": near, "withSuites": wider}


def _any(db: Db, expression: str) -> bool:
    select = "SELECT 1 FROM search WHERE search MATCH ? LIMIT 1"
    return bool(expression and db.execute(select, [expression]).fetchone())


def with_suites(db: Db, text: str) -> str | None:
    """The query with `case:` before its axes, if that would find suites that it misses."""
    query = parse(text)
    if not _any(db, query.suites_expression()):
        return None
    axes = {condition.typed for condition in query.exact_axes()}
    return " ".join("case:" * (typed in axes) + typed for typed in _split(text))


def _near(db: Db, query: Query, *, loosen: bool) -> list[views.NearMatch]:
    """Suites that include the shape or else, with `loosen`, runs that miss one condition."""
    looser = [query.suites_expression()]
    if loosen and not _any(db, looser[0]):
        looser = [query.expression(without=condition) for condition in query.conditions]
    found: dict[int, tuple[list[Condition], set[str]]] = {}
    for expression in filter(None, looser):
        select = "SELECT rowid, terms FROM search WHERE search MATCH ? ORDER BY rowid DESC LIMIT ?"
        for run_id, text in db.execute(select, [f"({expression}) NOT ({query.expression()})", MAX_NEAR]):
            has = set(text.split())
            unmet = [each for each in query.conditions if not each.holds(has)]
            if len(found) < MAX_NEAR:
                found[run_id] = unmet, has
        if len(found) == MAX_NEAR:
            break
    near = [
        _near_match(db, run, unmet, has)
        for run, (unmet, has) in zip(views.runs(db, found), found.values(), strict=True)
    ]
    return sorted(
        near, key=lambda each: (not each["run"]["rank"], each["run"]["group"], each["run"]["rank"] or 0)
    )


def _near_match(db: Db, run: views.Run, unmet: list[Condition], has: set[str]) -> views.NearMatch:
    mismatches = [_mismatch(condition, has, run) for condition in unmet if condition.in_suite not in has]
    cases: list[views.RunCase] = []
    if inside := [condition for condition in unmet if condition.in_suite in has]:
        wanted = {condition.terms[0] for condition in inside}
        for case in details.cases(db, related(db, run["digest"])):
            if wanted <= {terms.axis_term(*axis) for axis in case["axes"].items()}:
                cases.append(case)
        where = f"{len(cases)} of this suite's cases" if cases else "spread over this suite's cases"
        mismatches.append(f"{' '.join(condition.typed for condition in inside)} is {where}")
    return {"run": run, "mismatches": mismatches, "cases": cases[:MAX_NEAR]}


def _mismatch(condition: Condition, has: set[str], run: views.Run) -> str:
    if condition.prefix == ":gpu:":
        return f"{condition.typed}: it ran on {run['hardware']}"
    spelt = {term.removeprefix(":case") for term in has}
    actual = [term.removeprefix(condition.prefix) for term in spelt if term.startswith(condition.prefix)]
    actual.sort(key=lambda value: (len(value) * value.isdigit(), value))
    return f"{condition.typed}: it has {' '.join(actual[:8]) or 'none'}{' …' * (len(actual) > 8)}"
