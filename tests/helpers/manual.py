"""The manual's pages, and a way to run their Python snippets."""

import re

from helpers.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_snippet(code, page, names):
    exec(compile(code, page.name, "exec"), names)
