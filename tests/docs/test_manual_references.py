"""The manual's links, paths, flags and quotations of the source all lead somewhere."""

import re

import pytest
from manual import PAGES, blocks, name_of, prose, shows

from harness import ROOT

SOURCE_FOLDERS = "api bench cli codegen diagnostics engine frontend ir kernels passes runtime tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_source_paths_exist(page):
    for path in re.findall(r"`(\w+/[\w./]*)`", prose(page)):
        assert path.split("/")[0] not in SOURCE_FOLDERS.split() or (ROOT / path).exists(), path


def test_excerpts_are_in_the_source():
    excerpts = [block for page in PAGES for block in blocks(page) if "from" in block.marks]
    assert excerpts
    for block in excerpts:
        assert shows(f"...{block.text}...", (ROOT / block.marks["from"]).read_text()), block.text


def test_the_readme_links_every_page():
    readme = prose(ROOT / "README.md")
    assert [page for page in ROOT.glob("docs/*.md") if f"({name_of(page)}" not in readme] == []


def test_the_documented_flags_are_those_of_the_program(opfuse):
    def flags(text):
        return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))

    listing = opfuse("--help").stdout.partition("SUBCOMMANDS:")[2].partition("Example:")[0]
    commands = re.findall(r"^  (\w+) ", listing, re.MULTILINE)
    real = flags("".join(opfuse(command, "--help").stdout for command in commands))
    assert flags(prose(ROOT / "docs" / "command-line.md")) == real
