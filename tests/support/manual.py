"""Read the README and the pages under docs/ as Markdown: their code, commands and links."""

import functools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

import outpace
from outpace.config import algorithms

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """A block that opens with `# name.py` or `# name.yaml` is a file that commands may use."""
        named = re.match(r"# (\S+\.(py|yaml))\n", self.text)
        return named and named[1]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    return [Block(token.info, token.content) for token in _tokens(page) if token.type == "fence"]


def commands(block):
    """The arguments of each `outpace` in a shell block."""
    if block.language != "sh":
        return []
    lines = re.split(r"\n|&&", block.text.replace("\\\n", " "))
    split = (shlex.split(line, comments=True) for line in lines)
    return [words[1:] for words in split if words[:1] == ["outpace"]]


def write_the_files(folder):
    for page in PAGES:
        for block in blocks(page):
            if block.file:
                (folder / block.file).write_text(block.text, encoding="utf-8")


def code_spans(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline(page))
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """As GitHub makes them."""
    tokens = _tokens(page)
    titles = (tokens[i + 1].content for i, x in enumerate(tokens) if x.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def settings_table():
    """What docs/settings.md must hold. `python tests/support/manual.py` prints it."""
    used_by, count = {}, len(algorithms.REGISTRY)
    for algo in algorithms.REGISTRY:
        for setting in outpace.settings(algo):
            used_by.setdefault(setting, []).append(algorithms.get(algo).title)
    rows = ["| key | default | meaning | only for |", "| --- | --- | --- | --- |"]
    for setting in sorted(used_by, key=lambda setting: len(used_by[setting]) < count):
        only = ", ".join(used_by[setting]) if len(used_by[setting]) < count else ""
        rows.append(f"| `{setting.key}` | {setting.default} | {setting.meaning} | {only} |")
    return [row.replace("|  |", "| |") for row in rows]


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse(text(page))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


if __name__ == "__main__":
    print(*settings_table(), sep="\n")
