"""A copy of a starter, made to serve one model."""

import dataclasses
import itertools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from ..common import manifest
from ..common.files import read_text
from ..common.hosting import runtime
from ..common.sources import PlannedAdapter, has_adapter_beside
from ..container.instances import Instance
from . import sampling_defaults
from .handlers import Handler
from .lock import runtime_recipe
from .tasks import CHAT, TRANSLATE, Task, example_languages
from .trained import Trained

ADAPTER_VARIABLE = "ADAPTER"


@dataclass(frozen=True)
class Starter:
    model: Trained
    task: Task
    instance: Instance
    packages: list[str]  # What this model needs beyond the starter's own.
    defaults: sampling_defaults.Values  # Of the chat starter's request.

    @property
    def _choices(self) -> list[str]:
        return [adapter.name for adapter in self.model.plan.adapters if adapter.merge is False]

    def tailor(self, folder: Path) -> None:
        """`folder` holds the starter's files."""
        path = folder / manifest.FILENAME
        document: Any = tomlkit.parse(read_text(path))
        names = self._choices or [Path(self.model.named[0].location).name]
        document["summary"] = f"{self.task.name} with {', '.join(names)}"
        document["model"] = self._model_table()
        document["runtime"]["packages"].extend(self.packages)
        document["hardware"].update(dataclasses.asdict(self.instance))
        document["demo"] = self._demo_table()
        path.write_text(document.as_string(), encoding="utf-8")
        if self.packages:
            (folder / runtime.LOCK).write_bytes(runtime_recipe(Handler(folder)).resolve().encode())
        self._drop_other_examples(folder / "examples")
        self._name_adapters(folder / "examples")
        if self.task.name == TRANSLATE:
            _add_parameters(folder / f"examples/{TRANSLATE}.json", example_languages(self.model.plan))
        interface = folder / "interface.py"
        interface.write_bytes(sampling_defaults.add_to_interface(read_text(interface), self.defaults).encode())
        for name, source in self.model.files_to_copy().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)  # Not a link: the next training run may write to the same place.

    def _model_table(self) -> dict[str, Any]:
        plan = self.model.plan
        table: dict[str, Any] = {}
        base_is_copied = self.model.folder_for(plan.base) is not None
        if not base_is_copied:
            table["base"] = str(plan.base)
        if plan.tokenizer_is_named:
            table["tokenizer"] = str(plan.tokenizer)
        table |= {"task": self.task.name, "auto_class": self.task.auto_class}
        adapters = [self._adapter_table(adapter) for adapter in plan.adapters]
        is_applied = any(adapter["source"] == "@base" for adapter in adapters)
        if has_adapter_beside(plan.base) and not is_applied and not base_is_copied:
            table["already_merged"] = True
        if adapters and not self._choices:
            adapters[-1]["env"] = ADAPTER_VARIABLE
        if adapters:
            table["adapters"] = adapters
        return table

    def _adapter_table(self, adapter: PlannedAdapter) -> dict[str, Any]:
        table: dict[str, Any] = {"name": adapter.name, "source": str(adapter.source)}
        folder = self.model.folder_for(adapter.source)
        if str(adapter.source) == str(self.model.plan.base):
            table["source"] = "@base"
        elif folder == ".":
            table["source"] = "."
        elif folder:
            table |= {"source": ".", "subfolder": folder}
        if adapter.merge is not None:  # Left unset, it must be settled by whoever attaches a second adapter.
            table["merge"] = adapter.merge
        return table

    def _demo_table(self) -> dict[str, Any]:
        """The tests and CI load this, so it must be small, and on the Hub."""
        plan = self.model.plan
        is_small = self.instance.accelerator == "cpu" and not self.model.has_folders
        if is_small or not self.task.stand_in or len(plan.adapters) > 1:
            return {"note": "There is no stand-in, so the model itself is loaded."}
        variables = tomlkit.inline_table()
        variables["BASE_MODEL"] = self.task.stand_in
        if plan.tokenizer_is_named:
            variables["TOKENIZER"] = self.task.stand_in
        if plan.adapters:
            variables[ADAPTER_VARIABLE] = "none"
        return {"note": f"{self.task.stand_in} stands in for the model.", "variables": variables}

    def _name_adapters(self, examples: Path) -> None:
        """Where there is a choice, a request that names no adapter is refused."""
        for path, name in zip(sorted(examples.glob("*.json")), itertools.cycle(self._choices)):
            _add_parameters(path, {"adapter": name})

    def _drop_other_examples(self, examples: Path) -> None:
        """The other starters have examples for each of their tasks, named after it."""
        if self.task.name == CHAT:
            return
        for path in examples.iterdir():
            if not path.name.startswith(self.task.name):
                path.unlink()


def _add_parameters(example: Path, parameters: dict[str, str]) -> None:
    body = json.loads(read_text(example))
    body["parameters"] = parameters | body.get("parameters", {})
    example.write_text(json.dumps(body, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
