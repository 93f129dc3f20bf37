"""Reads the manual's Markdown. CONTRIBUTING.md describes the words that may follow a code fence."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT

PATTERNS = ("*.md", "docs/*.md", "bench/*.md", "models/*/*.md", "tests/data/*/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
FENCE = re.compile(r"^ *```(?P<info>[^\n]*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    language: str
    marks: dict[str, str]
    text: str

    def commands(self) -> list[tuple[str, str | None]]:
        """Each shell command, and the output that the page shows for it."""
        text = self.text.replace("\\\n", "")
        if self.language == "sh":
            return [(line, None) for line in text.splitlines()]
        if self.language == "console":
            steps = re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]
            return [step.partition("\n")[::2] for step in steps]
        return []


def name_of(page: Path) -> str:
    return str(page.relative_to(ROOT))


def blocks(page: Path) -> list[Block]:
    found = []
    for fence in FENCE.finditer(page.read_text()):
        language, *words = fence["info"].split() or [""]
        marks = dict(word.partition("=")[::2] for word in words)
        found.append(Block(language, marks, textwrap.dedent(fence["text"])))
    return found


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text())


def shows(excerpt: str, text: str) -> bool:
    """Whether `excerpt` is all of `text`, apart from spacing. `...` stands for anything."""
    parts = (re.escape(" ".join(part.split())) for part in excerpt.split("..."))
    return re.fullmatch(".*?".join(parts), " ".join(text.split())) is not None
