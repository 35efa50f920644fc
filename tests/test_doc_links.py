"""Every relative link in the docs names a file, and a heading, that exists."""

import re

import pytest
from support import ROOT


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in get_anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []
