"""A module's or a class's name tells a reader which one is meant."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "ridgeline"
FILES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py"))]


def owner(path):
    """Each op, back end and suite names its parts as the others do. All other code is one owner's."""
    depth = {"ops": 2, "backends": 2, "bench": 3 if path.parts[1:2] == ("suites",) else None}.get(
        path.parts[0]
    )
    if path == Path("reference.py"):
        return path
    return Path(*path.parts[:depth]) if depth and len(path.parts) > depth else None


def clashes(named):
    places = defaultdict(list)
    for name, path in named:
        places[name].append(path)
    return {name: paths for name, paths in places.items() if len(paths) > 1 and not _are_twins(paths)}


def _are_twins(paths):
    owners = set(map(owner, paths))
    return None not in owners and len(owners) == len(paths)


def test_no_two_modules_share_a_name():
    # A module of `cli` is named after its command.
    modules = [path for path in FILES if path.parts[0] != "cli"]
    assert (
        clashes((path.parent.name if path.stem == "__init__" else path.stem, path) for path in modules) == {}
    )


def test_no_two_classes_share_a_name():
    trees = {path: ast.parse((PACKAGE / path).read_bytes()) for path in FILES}
    classes = [
        (node.name, path) for path in FILES for node in trees[path].body if isinstance(node, ast.ClassDef)
    ]
    assert clashes(classes) == {}
