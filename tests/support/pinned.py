"""A handler that plans its stack through `common/`, and the least that a plan takes for a base and an adapter."""

import json

PLANNING_HANDLER = """
from dataclasses import dataclass
from common.endpoint import Endpoint
from common.env import ModelSettings
from common.sources import plan_stack
@dataclass(kw_only=True)
class Settings(ModelSettings):
    {settings}
class EndpointHandler(Endpoint):
    settings_type = Settings
    def load(self, settings):
        self.plan = plan_stack(self.manifest.model, self.path, settings=settings)
"""
BASE = {"config.json": '{"model_type": "llama"}', "model.safetensors": b"\0", "vocab.json": "{}"}


def lora(base="acme/base", folder=""):
    config = json.dumps({"peft_type": "LORA", "base_model_name_or_path": base})
    return {f"{folder}adapter_config.json": config, f"{folder}adapter_model.safetensors": b"\0"}


def adapter(source, name="tune"):
    return f'\n[[model.adapters]]\nname = "{name}"\nsource = "{source}"\n'
