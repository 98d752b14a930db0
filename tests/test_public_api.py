"""Shipped handlers and starters import only the names of common/ that docs/api.md shows."""

import ast
import re

import pytest

from support import ROOT

SHIPPED = sorted([*ROOT.glob("handlers/**/*.py"), *ROOT.glob("scripts/handlerkit/templates/**/*.py")])


def source_of(module):
    return ROOT / f"{module.replace('.', '/')}.py"


def public_names(path):
    listed = re.search(r"^__all__[^=]*= \[(.*?)\]", path.read_text(), re.MULTILINE | re.DOTALL)
    return re.findall(r"\w+", listed[1]) if listed else []


def used_names(path):
    """Each module of common/ with a name that the file takes from it, by import or as an attribute."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "common":
            for alias in node.names:
                if source_of(f"{node.module}.{alias.name}").is_file():
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                else:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            yield modules[node.value.id], node.attr


def test_handlers_and_starters_use_only_public_names():
    used = {pair for path in SHIPPED for pair in used_names(path)}
    assert ("common.vocab", "require_none") in used
    assert [(module, name) for module, name in used if name not in public_names(source_of(module))] == []


@pytest.mark.parametrize("folder", ["engines", "generation"])
def test_the_api_page_has_the_public_names_inside_a_folder(folder):
    page = (ROOT / "docs/api.md").read_text()
    for path in ROOT.glob(f"common/{folder}/**/*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in public_names(path):
            assert f"`{module}`" in page and re.search(rf"`{name}\b", page), f"{module}.{name}"
