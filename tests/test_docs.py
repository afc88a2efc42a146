"""Checks that the links and source paths in the documentation exist."""

import re
from pathlib import Path

import pytest

from support import REPO

PACKAGE = REPO / "plugin" / "afterpod"
ARCHITECTURE = PACKAGE / "README.md"
MANUAL = sorted(REPO.glob("docs/*.md"))
PAGES = sorted([*REPO.glob("*.md"), *MANUAL, *PACKAGE.rglob("*.md"), REPO / "tests/README.md"])
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")
REPO_PATH = re.compile(r"(?<![\w/.-])(?:\.ci|bench|conf|docker|docs|plugin|tests)/[\w./-]*\w")
# The architecture page names modules and packages relative to plugin/afterpod.
MODULE_PATH = re.compile(r"`([a-z_/]+(?:\.py|/))`")


def anchors(page):
    text = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.+)", text)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_and_paths_exist(page):
    text = page.read_text()
    for path, anchor in LINK.findall(text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert [path for path in REPO_PATH.findall(text) if not (REPO / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = (REPO / "README.md").read_text()
    assert [page.name for page in MANUAL if f"](docs/{page.name}) |" not in readme] == []


def test_the_pages_that_code_and_configurations_name_exist():
    files = [*PACKAGE.rglob("*.py"), *filter(Path.is_file, (REPO / "conf").rglob("*"))]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert "docs/deploying.md" in named
    assert [page for page in named if not (REPO / page).exists()] == []


def test_the_modules_on_the_architecture_page_exist():
    paths = MODULE_PATH.findall(ARCHITECTURE.read_text())
    assert paths
    assert [
        path for path in paths if not ((PACKAGE / path).exists() or (REPO / path).exists())
    ] == []


def test_the_classes_and_tables_on_the_architecture_page_exist():
    page = ARCHITECTURE.read_text()
    names = re.findall(r"`([A-Z]\w+)[`.]|\b([A-Z]\w+)\(", page)
    source = "".join(module.read_text() for module in PACKAGE.rglob("*.py"))
    defined = set(re.findall(r"(?m)^(?:class )?([A-Z]\w+)", source))
    assert {quoted or called for quoted, called in names} - defined == {"Checkpoint"}  # an example
