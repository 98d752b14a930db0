"""The RAG handler, built from its page alone, on real weights."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import cohere
import httpx2
import numpy as np
import pytest
from openai import OpenAI
from uv import find_uv_bin

from handlerkit.common.source import read_pins
from handlerkit.workspace.scaffold import init_workspace
from support import ROOT, cli, write_files
from support.serving import serving

pytestmark = pytest.mark.model

SECTION = (ROOT / "docs/retrieval.md").read_text().partition("## A RAG handler")[2]
FILES = dict(re.findall(r"^`([\w./]+)`[^\n]*:\n\n```\w+\n(.*?)^```", SECTION, re.DOTALL | re.MULTILINE))
CLIENT = re.search(r"^from openai .*?(?=^```)", SECTION, re.DOTALL | re.MULTILINE)[0]
PASSAGES = FILES["documents/towers.txt"].strip().split("\n\n")


@pytest.fixture(scope="module")
def rag(tmp_path_factory):
    root = tmp_path_factory.mktemp("work")
    init_workspace(root)
    folder = write_files(root / "handlers/rag", FILES)
    result = cli("lock", "rag", cwd=root)
    assert result.returncode == 0, result.stderr
    return folder


def test_it_is_short_and_uses_public_names_alone():
    source = FILES["handler.py"]
    assert len(source.splitlines()) < 80
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if node.module.startswith("common"):
            assert {each.name for each in node.names} <= set(importlib.import_module(node.module).__all__)
    assert not re.search(r"\._[a-z]", source)


def test_all_three_models_are_pinned_and_checked(rag):
    assert len(read_pins(rag)) == 3
    result = cli("check", rag)
    said = result.stdout + result.stderr
    assert result.returncode == 0 and "warning" not in said and "not checked" not in said, said
    assert re.search(r"about 7\d\d MB \(model .*, embedder .*, reranker .*\), of the hardware's 4 GB", said), said


def test_one_endpoint_answers_embeds_and_reranks(rag):
    with serving(rag) as server:
        script = CLIENT.replace("http://127.0.0.1:8000", server.url)
        printed = subprocess.check_output([sys.executable, "-c", script], text=True)
        best, _, answer = printed.split("\n", 2)
        assert best == f"[towers.txt] {PASSAGES[1]}"
        assert "2022" in answer

        reply = httpx2.post(server.url, json={"inputs": "Why does the tower lean?", "max_new_tokens": 2}, timeout=120)
        assert reply.json()["sources"][0]["text"] == PASSAGES[2]

        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        embedded = client.embeddings.create(model="default", input=["A landmark of France", *PASSAGES])
        query, *passages = np.array([each.embedding for each in embedded.data])
        assert len(query) == 384 and np.argmax(passages @ query) == 0

        reranker = cohere.Client(base_url=server.url, api_key="unused")
        ranked = reranker.rerank(query="Which tower leans?", documents=PASSAGES, top_n=1)
        assert [each.index for each in ranked.results] == [2]


@pytest.mark.container
def test_it_rehearses_within_the_instance(rag):
    path = os.pathsep.join([str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    result = cli("rehearse", rag, env={"PATH": path})
    assert result.returncode == 0, result.stdout + result.stderr
    assert float(re.search(r"peak memory ([\d.]+) GB", result.stdout)[1]) < 4
