import ast
import json
import re

import pytest

from common import manifest
from common.fields import specs
from support import ROOT, cli, write_files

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


@pytest.mark.parametrize(
    "table", ["Manifest", "Model", "Adapter", "Runtime", "Hardware", "Deploy", "Stage", "Bundle", "Demo"]
)
def test_the_manifest_page_has_every_key_with_its_help(table):
    page = (ROOT / "docs/manifest.md").read_text()
    for spec in specs(getattr(manifest, table)):
        assert not spec.help or re.search(rf"\| `{spec.name}` \|.*{re.escape(spec.help)}", page), spec.name


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    for path in ROOT.glob("common/[!_]*.py"):
        [exported] = re.findall(r"^__all__[^=]*= \[(.*?)\]", path.read_text(), re.MULTILINE | re.DOTALL)
        for name in re.findall(r"\w+", exported):
            assert f"common.{path.stem}" in page and re.search(rf"[`.]{name}\b", page), f"{path.stem}.{name}"


def test_the_request_page_names_files_and_methods_that_exist():
    page = (ROOT / "docs/request-path.md").read_text()
    paths = re.findall(r"`([\w/]+\.py)`", page)
    files = [ROOT / "common" / path for path in paths if path != "model.py"]  # That one is the starter's.
    nodes = [node for file in files for node in ast.parse(file.read_text()).body]
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    methods = {f"{cls.name}.{member.name}" for cls in classes for member in cls.body if hasattr(member, "name")}

    assert set(re.findall(r"`([A-Z]\w+\.\w+)`", page)) - methods == set()


@pytest.mark.model
def test_the_readmes_reply_is_what_make_run_prints():
    question, reply = re.findall(r"```json\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert json.loads(question) == json.loads((ROOT / "handlers/teapot/examples/1-question.json").read_text())
    assert reply == cli("run", "teapot", "--demo").stdout


IMPORTS = """\
from dataclasses import dataclass

from common.endpoint import Endpoint, Reply
from common.env import Settings
from common.fields import field
from common.request import Request


"""


def test_the_readmes_finding_and_push_are_what_its_handler_gives(tmp_path, cloud):
    readme = PAGES[0].read_text()
    code = IMPORTS + re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    finding, push = re.findall(r"```console\n\$ .*?\n(.*?)```", readme, re.DOTALL)
    folder = write_files(tmp_path / "handlers/reviews", {"handler.py": code, "endpoint.toml": 'repo = "acme/reviews"'})
    options = {"cwd": tmp_path, "env": cloud.environ()}

    assert cli("check", "reviews", **options).stdout == finding
    cli("push", "reviews", "--create", "--no-check", **options)
    write_files(folder, {"handler.py": code.replace("dtype=", "torch_dtype=")})
    assert cli("push", "reviews", **options).stdout.startswith(push)
