import dataclasses
import tomllib

import pytest

from common.manifest import Manifest, load_manifest

# Frozen: whatever format 1 could say must open in every later release.
FORMAT_1 = """
format = 1
summary = "Ça marche"
repo = "acme/quiz"

[model]
base = "acme/base@v2"
auto_class = "AutoModelForCausalLM"
tokenizer = "."
dtype = "bfloat16"
device_map = { "" = 0 }
quantization = "4bit"
merge_quantized = true

[[model.adapters]]
name = "style"
source = "acme/style"
subfolder = "final"
env = "STYLE"
merge = false

[runtime]
packages = ["transformers==5.18.0"]

[hardware]
vendor = "gcp"
region = "us-east4"
accelerator = "gpu"
instance_type = "nvidia-l4"
instance_size = "x1"
memory_gb = 24
min_replicas = 1
max_replicas = 3
scale_to_zero_minutes = 30

[deploy]
name = "quiz-live"
variables = { TEMPERATURE = "0.2" }
secrets = ["HF_TOKEN"]

[demo]
note = "Small."
variables = { BASE_MODEL = "acme/tiny" }
"""


def load(folder, data):
    (folder / "endpoint.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_manifest(folder)


def test_format_1_opens_whole(tmp_path):
    def holds(found, written):
        if isinstance(written, dict):
            return all(holds(found[key], value) for key, value in written.items())
        if isinstance(written, list):
            return all(holds(*pair) for pair in zip(found, written, strict=True))
        return found == written

    assert holds(dataclasses.asdict(load(tmp_path, FORMAT_1)), tomllib.loads(FORMAT_1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert load(tmp_path, FORMAT_1.replace("\n", "\r\n").encode(encoding)) == load(tmp_path, FORMAT_1)


def test_a_stage_replaces_only_the_keys_that_it_has(tmp_path):
    stage = "[stages.test]\nhardware.min_replicas = 0\ndeploy = { server = 'handlerkit', variables.SEED = '1' }"
    whole = load(tmp_path, FORMAT_1 + stage)
    staged = whole.staged("test")
    assert staged.hardware == dataclasses.replace(whole.hardware, min_replicas=0)
    variables = {"TEMPERATURE": "0.2", "SEED": "1"}
    assert staged.deploy == dataclasses.replace(whole.deploy, name=None, server="handlerkit", variables=variables)
    assert whole.servers == {"platform", "handlerkit"}


def test_a_folder_without_one_gets_the_defaults(tmp_path):
    assert load_manifest(tmp_path) == Manifest()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2\nnew_key = 1", "has format 2.*Upgrade handlerkit"),
        ("[hardware]\nmax_replica = 2", "hardware.max_replica is not a known key. The nearest is 'max_replicas'"),
        ("[hardware]\nmin_replicas = 2", "above max_replicas"),
        ("[model]\ndtype = 'fp16'", "model.dtype is 'fp16', but must be one of"),
        ("[[model.adapters]]\nsource = 'a/b'", r"model.adapters\[0\].name is missing"),
        ("[deploy.variables]\nSEED = 1", "deploy.variables.SEED is 1, but must be text"),
        ("[stages.test]\nhardware.max_replica = 2", "In stages.test, hardware.max_replica is not a known key"),
        ("[stages.test]\nhardware.min_replicas = 2", "In stages.test, .*above max_replicas"),
        ("[stages.test]\nmax_replicas = 2", "stages.test.max_replicas is not a known key.*hardware, deploy"),
        ("[stages.My_Test]", "'My_Test' cannot name a stage"),
        ("repo = acme", "not valid TOML.*line 1"),
        ("summary = 'é'".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"endpoint.toml.*{message}"):
        load(tmp_path, text)
