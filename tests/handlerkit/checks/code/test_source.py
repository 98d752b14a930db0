"""Broken folders that `check` rejects, and working ones that it must leave alone."""

import pytest

from handlerkit.cli import main
from support import write_files

TOKEN = "hf_" + "aB3dE5gH7j" * 3 + "kLmN"
CALL = "    def __call__(self, data): ...\n"


def handler(*lines):
    return {"handler.py": "class EndpointHandler:\n" + "".join(f"    {line}\n" for line in lines) + CALL}


@pytest.mark.parametrize(
    ("code", "files", "kind", "place", "words"),
    [
        ("import bitsandbytes", {}, "undeclared-import", "handler.py:1", "bitsandbytes to requirements.txt"),
        ("def f():\n    import cv2", {}, "undeclared-import", "handler.py:2", "opencv-python"),
        ("import a", {"a.py": "\nimport no_such"}, "undeclared-import", "a.py:2", "no_such"),
        ("import importlib\nimportlib.import_module('no_such')", {}, "undeclared-import", "handler.py:2", "no_such"),
        ("try:\n    import cv2\nexcept ImportError:\n    raise", {}, "undeclared-import", "handler.py:2", "cv2"),
        ("try:\n    import cv2\nexcept KeyError:\n    pass", {}, "undeclared-import", "handler.py:2", "cv2"),
        (
            "import cv2",
            {"requirements.txt": "opencv-python; os_name=='nt'"},
            "undeclared-import",
            "handler.py:1",
            "cv2",
        ),
        ("def f(:", {}, "syntax", "handler.py:1", "syntax error"),
        ("x = 1\nreturn x", {}, "syntax", "handler.py:2", "outside function"),
        ("type X = int", {}, "syntax", "handler.py:1", "Python 3.11"),
        ("import a", {"a.py": "x = 1".encode("utf-16")}, "syntax", "a.py", "UTF-8"),
        ("", {"handler.py": None, "src/handler.py": ""}, "entry", "handler.py", "Move src/handler.py"),
        ("", {"handler.py": "class Handler: ..."}, "entry", "handler.py", "Rename the class Handler"),
        ("", {"handler.py": "def f():\n    class EndpointHandler: ..."}, "entry", "handler.py", "no EndpointHandler"),
        ("", handler("def __init__(self): ..."), "entry", "handler.py:2", "the model's path"),
        ("", handler("def __init__(self, path, device): ..."), "entry", "handler.py:2", "the model's path"),
        ("", handler("def __init__(self, *, path=''): ..."), "entry", "handler.py:2", "the model's path"),
        ("", handler(), "entry", "handler.py:1", "no __init__"),
        ("", {"handler.py": "class EndpointHandler:\n def __init__(s, p): ..."}, "entry", "handler.py:1", "__call__"),
        (
            "",
            {"handler.py": "from a import B as EndpointHandler", "a.py": f"class B:\n    def __init__(s): ...\n{CALL}"},
            "entry",
            "a.py:2",
            "the model's path",
        ),
        ("from .a import b", {"a.py": "b = 1"}, "relative-import", "handler.py:1", "`from a import b`"),
        ("import p.a", {"p/a.py": "from .. import b"}, "relative-import", "p/a.py:1", "`import b`"),
        ("from helpers import x", {}, "undeclared-import", "handler.py:1", "helpers.py"),
        ("import p.b", {"p/a.py": ""}, "missing-module", "handler.py:1", "p/b.py"),
        ("from p import b", {"p/__init__.py": "a = 1"}, "missing-module", "handler.py:1", "p/b.py"),
        ("import outside", {"../outside.py": ""}, "missing-module", "handler.py:1", "not part of the bundle"),
        ("import peft.mine", {"peft/mine.py": ""}, "shadowed-module", "handler.py:1", "__init__.py"),
        ("import tokenizers", {"tokenizers.py": ""}, "shadowed-module", "handler.py:1", "Rename"),
        ("import tfidf", {"tfidf.py": ""}, "skipped-file", "tfidf.py", "`tf*`"),
        ("open(path + '/m/a.onnx')", {"m/a.onnx": b"x"}, "skipped-file", "m/a.onnx", "`*onnx*`"),
        ("print(f'{path}/rust_docs')", {"rust_docs/a.md": ""}, "skipped-file", "rust_docs/a.md", "`rust*`"),
        ("print('*.md')", {"tf_guide.md": ""}, "skipped-file", "tf_guide.md", "`tf*`"),
        ("import pytorch_x", {"pytorch_x.py": "", "a.safetensors": b""}, "skipped-file", "pytorch_x.py", "safetensors"),
        (f"\n\nx = 1\ny = '{TOKEN}'", {}, "token", "handler.py:2", "Revoke"),
        ("", {"notes.txt": f"a\r\nb={TOKEN}".encode("utf-16")}, "token", "notes.txt:2", "Revoke"),
        ("", {"examples/1.json": '{"text": "hi"}'}, "example", "examples/1.json:1", '"inputs"'),
        ("", {"examples/1.jsonl": '{"inputs": 1}\n\n{"a": 1}'}, "example", "examples/1.jsonl:3", '"inputs"'),
        ("", {"examples/1.json": "{'inputs': 1}"}, "example", "examples/1.json", "line 1"),
        ("from transformers import Qwen3VLForConditionalGeneration", {}, "architecture", "handler.py:1", "4.51.3"),
        ("import transformers", {"config.json": '{"model_type": "qwen3_vl"}'}, "architecture", "config.json", "newer"),
        (
            "import transformers",
            {"config.json": '{"model_type": "llama", "rope_parameters": {"rope_theta": 5e5}}'},
            "architecture",
            "config.json",
            "wrong rope_theta",
        ),
        (
            "import transformers",
            {"config.json": '{"model_type": "t5"}', "tokenizer_config.json": '{"tokenizer_class":"TokenizersBackend"}'},
            "architecture",
            "config.json",
            "PreTrainedTokenizerFast",
        ),
        (
            "import common.endpoint",
            {"endpoint.toml": """runtime.packages = ['a; "sys_platform" == "linux"']"""},
            "manifest",
            "endpoint.toml",
            "without quotes",
        ),
        ("import cv2", {"endpoint.toml": "format = 9"}, "manifest", "endpoint.toml", "Upgrade"),
    ],
)
def test_rejects(check, code, files, kind, place, words):
    [finding] = [each for each in check(code, files) if each.severity != "unchecked"]
    assert (finding.severity, finding.code, finding.place) == ("error", kind, place)
    assert words in f"{finding.problem} {finding.fix}"
    assert finding.fix
    assert TOKEN not in str(finding)


@pytest.mark.parametrize(
    ("code", "files", "kind"),
    [
        ("import os\nos.system('pip install timm')", {}, "pip-install"),
        (
            "import subprocess, sys\nsubprocess.run([sys.executable, '-m', 'pip', '-q', 'install', 'x'])",
            {},
            "pip-install",
        ),
        ("import subprocess\nc = ['pip3', 'install', 'x']\nsubprocess.check_call(c)", {}, "pip-install"),
        ("import pip\npip.main(['install', 'x'])", {}, "pip-install"),
        ("def f(e):\n    return {'error': str(e)}", {}, "returned-error"),
        ("def f():\n    return [{'error': 'no'}]", {}, "returned-error"),
        ("from __future__ import annotations\nfrom dataclasses import dataclass", {}, "entry"),
        ("", {"train.py": "def f(:"}, "syntax"),
        ("import odd_name", {"requirements.txt": "some-other-name"}, "undeclared-import"),
    ],
)
def test_warns(check, code, files, kind):
    assert [(each.severity, each.code) for each in check(code, files) if each.severity != "unchecked"] == [
        ("warning", kind)
    ]


@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("import os, torch, PIL.Image, yaml, sklearn, numpy, sentence_transformers, google.protobuf", {}),
        ("try:\n    import flash_attn\nexcept ImportError:\n    flash_attn = None", {}),
        ("try:\n    import a\nexcept Exception:\n    pass", {"a.py": "import flash_attn"}),
        ("try:\n    from .a import b\nexcept ImportError:\n    from a import b", {"a.py": "b = 1"}),
        ("import contextlib\nwith contextlib.suppress(ImportError):\n    import flash_attn", {}),
        ("import importlib.util\nif importlib.util.find_spec('xformers'):\n    import xformers", {}),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import cv2", {}),
        ("if __name__ == '__main__':\n    import gradio", {}),
        (
            "import cv2, bs4, faiss, dotenv",
            {"requirements.txt": "opencv-python\nBeautifulSoup4\nfaiss_cpu\npython-dotenv"},
        ),
        ("import clip", {"requirements.txt": "git+https://example.invalid/openai/CLIP.git"}),
        ("from p import a, c", {"p/__init__.py": "from .b import c", "p/a.py": "from . import b", "p/b.py": "c = 1"}),
        ("import sys\nsys.path.append(__file__[:-10] + 'src')\nimport mine", {"src/mine.py": ""}),
        ("import sys, tokenizers\nsys.path.append('.')", {"tokenizers/vocab.txt": ""}),
        ("", {"train.py": "import wandb", "tf_model.h5": b"", "onnx/model.onnx": b"", ".env": TOKEN}),
        ("token = 'hf_" + "x" * 34 + "'\nprint('Run pip install x')\ndef f():\n    return {'error': None}", {}),
        (
            "",
            {"handler.py": b"\xef\xbb\xbfclass EndpointHandler:\r\n def __init__(*a): 1\r\n def __call__(s, d): 1\r\n"},
        ),
        ("", {"handler.py": "from torch.nn import Module\nclass EndpointHandler(Module): ..."}),
        ("", handler("def __init__(self, model_dir, **options): ...")),
        ("", {"examples/1.json": b'\xef\xbb\xbf{"inputs": null}\r\n'}),
        ("from transformers import AutoModel, LlamaForCausalLM", {"config.json": '{"model_type": "llama"}'}),
        ("import transformers", {"config.json": '{"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}'}),
        ("", {"config.json": '{"model_type": "mine"}'}),
    ],
)
def test_raises_no_false_alarm(check, code, files):
    assert [each for each in check(code, files) if each.severity != "unchecked"] == []


def test_reports_everything_at_once_with_errors_first(check):
    code = f"import os, cv2\nfrom . import a\nos.system('pip install x')\nt = '{TOKEN}'"
    found = check(code, {"requirements.txt": "transformers>=5", "examples/a.json": "{}"})
    kinds = {"undeclared-import", "relative-import", "token", "transformers-5", "example"}
    assert {each.code for each in found[:-1]} == kinds
    assert found[-1].code == "pip-install"


def test_the_token_scan_alone_blocks_and_does_not_print_the_token(tmp_path, capsys):
    build = ["build", str(tmp_path / "mine"), "--out", str(tmp_path / "out")]
    write_files(tmp_path / "mine", {"handler.py": "def broken(:"})
    assert main(build) == 0
    write_files(tmp_path / "mine", {"a/config.json": f'"{TOKEN}"'})
    assert main(build) == 1
    printed = capsys.readouterr().err
    assert "a/config.json:1" in printed
    assert TOKEN not in printed


def test_a_missing_package_is_reported_once(check):
    [finding] = check("import a\ndef f():\n    import cv2.dnn", {"a.py": "import cv2\nfrom cv2 import imread"})
    assert (finding.code, finding.place) == ("undeclared-import", "a.py:1") and "2 more" in finding.problem


BESIDE_THE_WEIGHTS = "import sys\ndef load(path):\n    sys.path.insert(0, path)\n    from network import Net"


@pytest.mark.parametrize(
    ("code", "repo", "severity"),
    [
        (BESIDE_THE_WEIGHTS, "acme/has-it", "info"),
        (BESIDE_THE_WEIGHTS, "acme/lacks-it", "error"),
        (BESIDE_THE_WEIGHTS, "acme/pushed-it", "error"),  # The next push would delete it.
        (BESIDE_THE_WEIGHTS, "acme/unreadable", "unchecked"),
        (BESIDE_THE_WEIGHTS, None, "unchecked"),
        ("import modeling_net", None, "unchecked"),
        ("import cv2", "acme/unreadable", "error"),
    ],
)
def test_a_module_may_lie_in_the_hub_repo(check, publish, cloud, code, repo, severity):
    receipt = '{"format": 1, "handler": "mine", "files": {"network.py": "0"}}'
    cloud.hub.seed("acme/has-it", {"network.py": ""})
    cloud.hub.seed("acme/lacks-it", {"other.py": ""})
    cloud.hub.seed("acme/pushed-it", {"network.py": "", "handlerkit-receipt.json": receipt})
    assert [each.severity for each in check(code, repo=repo, offline=False)] == [severity]
