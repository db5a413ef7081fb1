"""Gathers a module of this package with all that it imports relatively, to run where the package isn't."""

import ast
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EAGER = ROOT / "_eager.py"


def as_package(module: Path, name: str) -> dict[str, str]:
    """Files by path, under a new top-level name. Folders of JSON beside a module come with it."""
    modules = _closure(module, [])
    tables = [table for path in modules for table in path.parent.glob("*/*.json")]
    files = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in [*modules, *tables]}
    # The real `__init__` of a package that only holds an imported module would bring in everything else.
    for folder in {folder for path in modules for folder in path.relative_to(ROOT).parents}:
        files.setdefault(folder / "__init__.py", '"""Part of Ridgeline."""\n')
    # Triton can't read lazy imports, which the process that runs the copy may have turned on.
    eager = EAGER.read_text(encoding="utf-8")
    entry = ".".join(module.relative_to(ROOT).with_suffix("").parts)
    files[Path("__init__.py")] = f'{eager}\n\n__import__(__name__ + ".{entry}")\nresolve_imports(__name__)\n'
    return {f"{name}/{path.as_posix()}": files[path] for path in sorted(files)}


def as_one_file(module: Path) -> str:
    """The modules one after another. They must import names, not modules, and define no name twice."""
    imports: dict[str, None] = {}
    bodies = []
    for path in _closure(module, []):
        text = path.read_text(encoding="utf-8")
        statements = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= {ast.unparse(node): None for node in statements if not getattr(node, "level", 0)}
        bodies.append("\n".join(text.splitlines()[statements[-1].end_lineno if statements else 0 :]).strip())
    return "\n\n\n".join(["\n".join(imports), *bodies]) + "\n"


def _closure(module: Path, seen: list[Path]) -> list[Path]:
    """Each module comes after those that it imports."""
    if module in seen:
        return []
    seen.append(module)
    return [path for imported in _relative_imports(module) for path in _closure(imported, seen)] + [module]


def _relative_imports(module: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                targets = (base / alias.name, base)
                files = (file for t in targets for file in (t / "__init__.py", t.with_suffix(".py")))
                yield next(file for file in files if file.is_file())
