"""Released modules that have since moved. Importing an old path gives the module at its new one."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "attachments": "call.attachments",
    "baseline": "workspace.baseline",
    "batch": "call.batch",
    "bundle": "workspace.bundle",
    "checks.architecture": "checks.model.architecture",
    "checks.entry": "checks.code.entry",
    "checks.fit": "checks.model.fit",
    "checks.habits": "checks.code.habits",
    "checks.headers": "checks.model.headers",
    "checks.import_graph": "checks.code.import_graph",
    "checks.import_names": "checks.packages.import_names",
    "checks.imports": "checks.code.imports",
    "checks.memory": "checks.model.memory",
    "checks.own_repo": "checks.model.own_repo",
    "checks.pip_file": "checks.packages.pip_file",
    "checks.plan": "checks.model.plan",
    "checks.requirements": "checks.packages.requirements",
    "checks.stack": "checks.model.stack",
    "destination": "call.destination",
    "endpoints": "hub.endpoints",
    "environment": "workspace.environment",
    "gateway": "container.request_rules",
    "host": "local.reloader",
    "interface": "workspace.interface",
    "journal": "call.journal",
    "lock": "workspace.lock",
    "openapi": "local.openapi",
    "ordered_map": "call.ordered_map",
    "packaged": "workspace.packaged",
    "playground": "local.playground",
    "push.protected": "workspace.protected",
    "push.receipt": "hub.receipt",
    "reference": "workspace.reference",
    "refresh": "workspace.refresh",
    "request_file": "workspace.request_file",
    "resolver": "container.resolver",
    "retry": "hub.retry",
    "saved_audio": "call.saved_audio",
    "scaffold": "workspace.scaffold",
    "sender": "call.sender",
    "server": "local.routes",
    "snapshot": "hub.snapshot",
    "watch": "local.watch",
}


class OldPaths:
    """A finder and loader for `sys.meta_path`. Both paths give the same object, so patching either one works."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != __package__ or path not in MOVED:
            return None
        return ModuleSpec(name, self, loader_state=f"{package}.{MOVED[path]}")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        assert placeholder.__spec__
        sys.modules[placeholder.__name__] = importlib.import_module(placeholder.__spec__.loader_state)
