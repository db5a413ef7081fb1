"""The manual's examples run, its links lead somewhere, and it names every command and option."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import typer.main

from ridgeline.cli import app

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)  # torch.compile imports a function's module
    for number, source in enumerate(examples(page), 1):
        exec(compile(source, f"{page.name}, example {number}", "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def commands(command, name):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{name} {word}")


def test_every_command_and_option_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    missing = []
    for name, command in commands(typer.main.get_command(app), "ridgeline"):
        missing += [name] * (name.removeprefix("ridgeline ") not in manual)
        flags = [option.opts for option in command.params if option.opts[0].startswith("-")]
        missing += [f"{name} {names[0]}" for names in flags if not any(flag in manual for flag in names)]
    assert missing == []
