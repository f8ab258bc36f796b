"""The docs' links, file names and commands lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FOLDERS = ("src", "services", "studies", "scripts", "tests", "deploy", "editors", "examples", "protos", "docs", ".ci")
FILES = [
    path.relative_to(ROOT).as_posix()
    for path in (*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*")))
    if "__pycache__" not in path.parts
]
EXAMPLES = ("src/a.ts", "deploy/gateway")  # a user's file, and kubectl's name for a Deployment


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(folder, link):
    name, _, anchor = link.partition("#")
    return (folder / name).exists() and (not anchor or anchor in anchors(folder / name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    whole = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in whole if not leads_somewhere(page.parent, link)] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_file_names(page):
    """A path from the root, or a Python file's name with as much of its folder as the page gives."""
    text = page.read_text()
    rooted = re.findall(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./@-]*[\w*]", text)
    modules = re.findall(r"`([\w/]+\.py)`", prose(page))
    missing = [name for name in rooted if name not in EXAMPLES and not any(ROOT.glob(name))]
    missing += [name for name in modules if not any(f"/{file}".endswith(f"/{name}") for file in FILES)]
    assert missing == []


def test_pages_that_the_code_names_exist():
    sources = [ROOT / name for name in FILES if not name.endswith((".md", ".png", ".gz")) and (ROOT / name).is_file()]
    named = {
        (source.name, link)
        for source in sources
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?", source.read_text(errors="replace"))
    }
    assert named
    assert [(source, link) for source, link in sorted(named) if not leads_somewhere(ROOT, link)] == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
