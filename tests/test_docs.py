import re

import pytest

from common import manifest
from common.fields import specs
from support import ROOT, cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("table", ["Manifest", "Model", "Adapter", "Runtime", "Hardware", "Deploy", "Bundle", "Demo"])
def test_the_manifest_page_has_every_key_with_its_help(table):
    page = (ROOT / "docs/manifest.md").read_text()
    for spec in specs(getattr(manifest, table)):
        assert not spec.help or re.search(rf"\| `{spec.name}` \|.*{re.escape(spec.help)}", page), spec.name


def test_the_readmes_reply_is_what_make_run_prints():
    assert f"```json\n{cli('run', 'teapot', '--demo').stdout}```" in PAGES[0].read_text()
