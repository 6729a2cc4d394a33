"""Each page's Python examples run, in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests import api

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS_TORCH = re.compile(r"^(import|from) (torch|transformers)", re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        # Padded, so that a traceback gives the page's own line numbers.
        source = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        if not api.HAS_TORCH and NEEDS_TORCH.search(source):
            pytest.skip("The page's other examples need torch.")
        exec(compile(source, str(page), "exec"), namespace)


@pytest.mark.skipif(not api.HAS_TORCH, reason="The reference covers the torch bridge.")
def test_the_reference_is_current():
    assert api.REFERENCE.read_text(encoding="utf-8") == api.reference(), "Run `make api`."


def test_each_public_argument_is_described():
    called = {name: value for name, value in api.public().items() if not name.endswith(")")}
    wrong = {name: found for name, value in called.items() if (found := api.misdescribed(value))}
    assert not wrong, 'List each argument, and nothing else, under "Args:" in the docstring.'


def test_a_missing_or_stale_description_is_found():
    def function(a, b, *args, new, blank=1):
        """Mentioning `new` here is not enough.

        Args:
          a, b: two at once,
            over: two lines.
          blank:
          renamed: no longer an argument.

        Returns:
          new: not an argument's description.
        """

    assert api.descriptions(function)[0] == (["a", "b"], "two at once, over: two lines.")
    assert api.misdescribed(function) == ["blank", "new", "renamed"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", EXAMPLE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_the_readme_lists_the_page(page):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", EXAMPLE.sub("", page.read_text()))
    for path, anchor in links:
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no such heading"
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()
