"""Recognises a file by its content and reads it into a bundle."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..bundle import Bundle
from ..documents import MAX_DOCUMENT_CHARS, json_values, located, yaml_values
from ..manifests import NAME
from ..validation import Shape, array, mapping, text
from .export_reader import read_export
from .markup import is_html, visible_text
from .page_reader import is_page, read_page
from .text_file import read_text
from .trace_reader import add_trace

_SUBMISSION = {
    "projects": ["SoftwareProject"],
    "operations": ["OperationSpec"],
    "workloads": ["WorkloadCase", "WorkloadSuite"],
    "implementations": ["ImplementationRevision"],
    "runs": [],
}
_WRAPPED = Shape(mapping({"manifest": Any, "projectSlug?": NAME, "slug?": NAME, "tags?": array(text(200))}))
_UNRECOGNISED = "not a manifest, submission, run page, export or trace"


def read(paths: Iterable[Path]) -> Bundle:
    """All the files as one bundle, so that they may refer to each other in any order."""
    bundle = Bundle()
    for path in paths:
        bundle.place = str(path)
        with located(bundle.place):
            read_content(bundle, read_text(path))
    return bundle


def read_content(bundle: Bundle, content: str) -> None:
    if re.fullmatch(r"[\s\ufeff]*", content):
        raise ValueError("the file is empty")
    if re.match(r"[\s\ufeff]*[{\[]", content):
        try:
            return _read_json(bundle, content)
        except json.JSONDecodeError as error:
            if re.match(r'[\s\[]*(\{\s*)?("|$)', content):  # otherwise it may be YAML in flow style
                raise ValueError(
                    f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
                ) from None
    if re.match(r"\s*(//|/\*|```)", content) and not is_page(content):
        raise ValueError("it starts with a comment or code fence, which neither JSON nor YAML has")
    if is_html(content):
        if len(content) > MAX_DOCUMENT_CHARS or not is_page(content := visible_text(content)):
            raise ValueError("HTML, but not a run's page")
    if is_page(content):
        return read_page(bundle, content)
    values = yaml_values(content)
    if not values:
        raise ValueError("the file has only comments")
    for number, value in enumerate(values, 1):
        with located(f"document {number}" if len(values) > 1 else ""):
            _add(bundle, value)
    return None


def _read_json(bundle: Bundle, content: str) -> None:
    """Exports may be joined with other files, so each value goes its own way."""
    values = json_values(content)
    start = list(islice(values, 2))

    def export_rows() -> Iterator[tuple[int, Any]]:
        for line, value in chain(start, values):
            rows = value if isinstance(value, list) and value else [value]  # `jq -s` makes one array
            if isinstance(rows[0], dict) and "table" in rows[0]:
                yield from ((line, row) for row in rows)
            else:
                with located(f"line {line}" if len(start) > 1 else ""):
                    _add(bundle, value)

    read_export(bundle, export_rows())


def _add(bundle: Bundle, value: Any) -> None:
    if isinstance(value, list):
        for index, item in enumerate(value):
            with located(f"[{index}]"):
                _add(bundle, item)
    elif not isinstance(value, dict):
        raise ValueError(_UNRECOGNISED)
    elif bundle.skip_serving(value):
        pass
    elif value.keys() & {"apiVersion", "kind"}:
        bundle.add(value)
    elif "run" in value:
        bundle.runs[bundle.add_triple(value)].partial = True
    elif value.keys() & {"workload", "evaluation"}:
        add_trace(bundle, value)
    elif value.keys() & _SUBMISSION.keys():
        _add_submission(bundle, value)
    else:
        raise ValueError(_UNRECOGNISED)


def _add_submission(bundle: Bundle, submission: dict[Any, Any]) -> None:
    for key, items in submission.items():
        if not isinstance(items, list):
            raise ValueError(f"{key!s:.80}: a submission has only lists: {', '.join(_SUBMISSION)}")
        for index, item in enumerate(items):
            with located(f"{key!s:.80}[{index}]"):
                if bundle.skip_serving(item):
                    continue
                if key not in _SUBMISSION:
                    raise ValueError(f"unknown field; a submission has {', '.join(_SUBMISSION)}")
                if key == "runs":
                    bundle.add_triple(item)
                    continue
                entry = _WRAPPED(
                    item if isinstance(item, dict) and "manifest" in item else {"manifest": item}
                )
                extra = {
                    "slug": entry.get("slug"),
                    "tags": entry.get("tags"),
                    "project": entry.get("projectSlug"),
                }
                bundle.add(entry["manifest"], *_SUBMISSION[key], **extra)
