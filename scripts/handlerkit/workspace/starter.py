"""A copy of a starter, made to serve one model."""

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomlkit

from ..common import manifest, runtime
from ..common.files import read_text
from ..container.instances import Instance
from .handlers import Handler
from .lock import make_lock
from .tasks import CHAT, Task
from .trained import Trained

ADAPTER_VARIABLE = "ADAPTER"


@dataclass(frozen=True)
class Starter:
    model: Trained
    task: Task
    instance: Instance
    packages: list[str]  # What this model needs beyond the starter's own.

    def tailor(self, folder: Path) -> None:
        """`folder` holds the starter's files."""
        path = folder / manifest.FILENAME
        document: Any = tomlkit.parse(read_text(path))
        document["summary"] = f"{self.task.name} with {Path(self.model.named.location).name}"
        document["model"] = self._model_table()
        document["runtime"]["packages"].extend(self.packages)
        document["hardware"].update(dataclasses.asdict(self.instance))
        document["demo"] = self._demo_table()
        path.write_text(document.as_string(), encoding="utf-8")
        if self.packages:
            (folder / runtime.LOCK).write_bytes(make_lock(Handler(folder)).encode())
        self._drop_other_examples(folder / "examples")
        for name, source in self.model.files_to_copy().items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)  # Not a link: the next training run may write to the same place.

    def _model_table(self) -> dict[str, Any]:
        plan, named = self.model.plan, self.model.named
        table: dict[str, Any] = {}
        if self.model.is_adapter or not named.local:  # Else the weights are the handler's own.
            table["base"] = str(plan.base)
        if plan.tokenizer_is_named:
            table["tokenizer"] = str(plan.tokenizer)
        table |= {"task": self.task.name, "auto_class": self.task.auto_class}
        adapters: list[dict[str, Any]] = [{"name": each.name, "source": str(each.source)} for each in plan.adapters]
        if not adapters:
            return table
        table["adapters"] = adapters
        adapters[-1]["env"] = ADAPTER_VARIABLE
        if named.local:
            adapters[-1]["source"] = "."
        if self.model.config.get("quantization_config"):  # Merging would change its output.
            for adapter in adapters:
                adapter["merge"] = False
        return table

    def _demo_table(self) -> dict[str, Any]:
        """The tests and CI load this, so it must be small, and on the Hub."""
        is_small = self.instance.accelerator == "cpu" and not self.model.named.local
        if is_small or not self.task.stand_in or len(self.model.plan.adapters) > 1:
            return {"note": "There is no stand-in, so the model itself is loaded."}
        variables = tomlkit.inline_table()
        variables["BASE_MODEL"] = self.task.stand_in
        if self.model.plan.tokenizer_is_named:
            variables["TOKENIZER"] = self.task.stand_in
        if self.model.is_adapter:
            variables[ADAPTER_VARIABLE] = "none"
        return {"note": f"{self.task.stand_in} stands in for the model.", "variables": variables}

    def _drop_other_examples(self, examples: Path) -> None:
        """The other starters have examples for each of their tasks, named after it."""
        if self.task.name == CHAT:
            return
        for path in examples.iterdir():
            if not path.name.startswith(self.task.name):
                path.unlink()
