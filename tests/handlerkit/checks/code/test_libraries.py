"""Calls that fail on the container's versions. tests/container runs some of them there."""

import pytest

from handlerkit.checks.code.libraries import REMOVED

AUTO = "from transformers import AutoModel, AutoTokenizer, BitsAndBytesConfig, pipeline\n"
TRAINS = "def train():\n    import no_such\n    AutoModel.from_pretrained(p, load_in_4bit=True)\n"


def verdicts(findings):
    return [(each.severity, each.code) for each in findings if each.severity != "unchecked"]


@pytest.mark.parametrize(
    ("code", "kind", "fix"),
    [
        (AUTO + "AutoModel.from_pretrained(p, load_in_8bit=True)", "undeclared-import", "bitsandbytes"),
        (AUTO + "BitsAndBytesConfig(load_in_4bit=True)", "undeclared-import", "bitsandbytes"),
        (AUTO + "pipeline(t, model_kwargs={'load_in_4bit': True})", "undeclared-import", "bitsandbytes"),
        (AUTO + "AutoModel.from_pretrained(p, attn_implementation='flash_attention_2')", "undeclared-import", "sdpa"),
        (AUTO + "AutoModel.from_pretrained(p, dtype='auto')", "argument", "torch_dtype"),
        (AUTO + "options = dict(dtype='auto'); pipeline(t, **options)", "argument", "torch_dtype"),
        ("import transformers as t\nt.LlamaForCausalLM.from_pretrained(p, dtype=d)", "argument", "torch_dtype"),
        ("import os\nfrom diffusers import QwenImagePipeline", "missing-name", "diffusers==0.36.0"),
        ("import diffusers\ndiffusers.QwenImagePipeline.from_pretrained(p)", "missing-name", "peft==0.22.0"),
        ("import os\nfrom diffusers.pipelines.qwenimage import QwenImagePipeline", "missing-name", "diffusers==0.36.0"),
        ("import os\nfrom transformers import Qwen3VLProcessor", "missing-name", "transformers==4.57.6"),
        ("import os\nimport transformers.models.qwen3_vl", "missing-name", "transformers==4.57.6"),
        ("import os\nfrom sentence_transformers import SparseEncoder", "missing-name", "sentence-transformers==5.1.2"),
    ],
)
def test_fails(check, code, kind, fix):
    [finding] = check(code)
    assert (finding.severity, finding.code, finding.place) == ("error", kind, "handler.py:2") and fix in finding.fix


@pytest.mark.parametrize(
    "code",
    [
        AUTO + "if gpu:\n    AutoModel.from_pretrained(p, load_in_8bit=True)",
        AUTO + "AutoModel.from_pretrained(p, load_in_8bit=wanted())",
        AUTO + "try:\n    AutoModel.from_pretrained(p, dtype=d)\nexcept TypeError:\n    pass",
    ],
)
def test_warns_where_the_call_may_not_matter(check, code):
    assert [each.severity for each in check(code)] == ["warning"]


@pytest.mark.parametrize(
    ("code", "requirements"),
    [
        (AUTO + "AutoModel.from_pretrained(p, load_in_8bit=False, torch_dtype=d).to(dtype=d)", ""),
        (AUTO + "AutoTokenizer.from_pretrained(p, dtype=d)", ""),
        (AUTO + "AutoModel.from_pretrained(p, load_in_8bit=True)", "bitsandbytes"),
        (AUTO + "AutoModel.from_pretrained(p, dtype=d)", "transformers==4.57.6"),
        ("from diffusers import QwenImagePipeline", "diffusers==0.36.0\npeft==0.22.0"),
        ("try:\n    from diffusers import QwenImagePipeline\nexcept ImportError:\n    pass", ""),
        ("from diffusers import *\nfrom diffusers.utils import load_image\nfrom peft.tuners import lora", ""),
        ("import transformers\ntransformers.logging.set_verbosity_error()\ntransformers.__version__.split()", ""),
        ("from huggingface_hub import hf_hub_download, errors\nimport huggingface_hub.utils", ""),
        (AUTO + "o = dict(load_in_8bit=True)\no['load_in_8bit'] = False\nAutoModel.from_pretrained(p, **o)", ""),
        (AUTO + "o = {'dtype': d}\no['torch_dtype'] = o.pop('dtype')\nAutoModel.from_pretrained(p, **o)", ""),
        (AUTO + TRAINS + "if __name__ == '__main__':\n    train()", ""),
        ("from mine import pipeline\npipeline(dtype=d)", ""),
    ],
)
def test_raises_no_false_alarm(check, code, requirements):
    found = verdicts(check(code, {"requirements.txt": requirements, "mine.py": ""}))
    assert [each for each in found if each != ("warning", "server-package")] == []


@pytest.mark.parametrize(("name", "successor"), REMOVED.items())
def test_a_removed_name_gets_its_successor_and_no_upgrade(check, name, successor):
    [finding] = check("from {} import {}".format(*name.rsplit(".", 1)))
    assert (finding.code, finding.fix) == ("missing-name", f"Use {successor}.")


def test_a_function_of_the_script_counts_if_the_endpoint_may_call_it_too(check):
    code = AUTO + TRAINS + "def load():\n    train()\nif __name__ == '__main__':\n    train()"
    assert verdicts(check(code)) == [("error", "undeclared-import")] * 2
