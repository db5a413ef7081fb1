"""Finds the suites without importing them, so that `--help` and `make gpu-check` need no PyTorch.

Each folder of `suites` is one. It may have a `suite.json`, in which every key is optional:

    position            its place in a run; suites without one come last
    needs_fp8           true to leave it out of a default run on a GPU without FP8
    problem             the SOL-ExecBench problem that `ridgeline solution` exports it for
    constants, cases    that problem's shapes, which only the suite itself reads
"""

import json
import math
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().with_name("suites")


def folder(name: str) -> Path:
    return ROOT / name.replace("-", "_")


def facts(name: str) -> dict[str, Any]:
    """The contents of the suite's `suite.json`."""
    path = folder(name) / "suite.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def names() -> list[str]:
    found = (path.parent.name.replace("_", "-") for path in ROOT.glob("*/__init__.py"))
    return sorted(found, key=lambda name: (facts(name).get("position", math.inf), name))


def exportable() -> list[str]:
    return [name for name in names() if "problem" in facts(name)]


def needs_fp8(name: str) -> bool:
    return bool(facts(name).get("needs_fp8"))
