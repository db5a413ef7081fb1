"""A module's or a class's name tells a reader which one is meant."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "src" / "ridgeline"
FILES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py"))]


def has_twins(path):
    """Each op, back end and suite names its parts as the others do."""
    in_a_suite = path.parts[:2] == ("bench", "suites") and len(path.parts) > 3
    return in_a_suite or path.parts[0] in ("ops", "backends", "reference.py")


def clashes(named):
    places = defaultdict(list)
    for name, path in named:
        places[name].append(path)
    return {
        name: paths for name, paths in places.items() if len(paths) > 1 and not all(map(has_twins, paths))
    }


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
