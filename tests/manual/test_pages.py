import re

import pytest

from tests.manual.markdown import anchor
from tests.manual.pages import PAGES
from tests.support.paths import CHECKOUT

MANUAL = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")])


def prose_of(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_generated_page_is_current(path):
    assert path.read_text() == PAGES[path](), "run: make docs"


def test_every_link_leads_somewhere():
    broken = []
    for page in MANUAL:
        for file, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / file if file else page
            headings = re.findall("(?m)^#+ (.*)", prose_of(target)) if target.exists() else []
            if not target.exists() or (heading and heading not in map(anchor, headings)):
                broken.append(f"{page.name}: {file}#{heading}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in CHECKOUT.glob("docs/*.md") if page.name not in readme] == []
