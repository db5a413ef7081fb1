"""Recognises a file by its content and reads it into a bundle."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from .bundle import Bundle
from .documents import json_values, located, read_text, yaml_values
from .exports import read_export
from .manifests import NAME
from .pages import is_page, read_page
from .traces import add_trace
from .validation import Shape, array, mapping, text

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
            _read(bundle, read_text(path))
    return bundle


def _read(bundle: Bundle, content: str) -> None:
    if not content or content.isspace():
        raise ValueError("the file is empty")
    if re.match(r"\s*[{\[]", content):
        try:
            return _read_json(bundle, content)
        except json.JSONDecodeError as error:
            if re.match(r'[\s\[]*(\{\s*)?("|$)', content):  # otherwise it may be YAML in flow style
                raise ValueError(
                    f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}"
                ) from None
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
    values = json_values(content)
    first = next(values)
    if isinstance(first[1], dict) and "table" in first[1]:
        return read_export(bundle, chain([first], values))
    second = next(values, None)
    for line, value in chain([first], [second] if second else [], values):
        with located(f"line {line}" if second else ""):
            _add(bundle, value)
    return None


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
