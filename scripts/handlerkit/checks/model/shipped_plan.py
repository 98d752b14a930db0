"""Plans a stack with the `common/` that is shipped, and gives the result in the tool's own classes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common import env
from ...common.errors import Fault
from ...common.manifest import Model
from ...common.source import Source, SourceError, Unreachable
from ...common.sources import Plan, PlannedAdapter, plan_stack, select_base
from ...workspace import Handler, shipped

Table = dict[str, Any]


class ShippedPlanner:
    """`repo` is the folder that the endpoint would see."""

    def __init__(self, handler: Handler, repo: Path, environ: Mapping[str, str]) -> None:
        self.handler, self.repo, self.environ = handler, repo, dict(environ)

    def plan(self, model: Model) -> Plan:
        """`model` is the manifest's, perhaps without some adapters or the tokenizer."""
        if not shipped.has_own(self.handler, "sources"):
            return plan_stack(model, self.repo, self.environ)
        names = [adapter.name for adapter in model.adapters]
        answer = self._ask("plan", model, adapters=names, tokenizer=model.tokenizer)
        adapters = [self._adapter(table) for table in answer["adapters"]]
        base, tokenizer = self._source(answer["base"]), self._source(answer["tokenizer"])
        return Plan(base, adapters, tokenizer, answer["baked"], tokenizer_is_named=answer["tokenizer_is_named"])

    def base(self, model: Model) -> Source:
        """For a custom loader. Beside an older `common/`, the handler has its own copy of the tool's rule."""
        if shipped.has_own(self.handler, "sources"):
            answer = self._ask("base", model)
            if answer:
                return self._source(answer["base"])
        return select_base(model, self.repo, self.environ)

    def _ask(self, question: str, model: Model, **details: Any) -> Table:
        answer = shipped.ask(self.handler, question, folder=str(self.repo), environ=self.environ, **details)
        if "error" in answer:
            raise self._error(answer["error"], model)
        return answer

    def _adapter(self, table: Table) -> PlannedAdapter:
        source = self._source(table["source"])
        return PlannedAdapter(table["name"], source, table["merge"], tuple(table["extra_weights"]))

    def _source(self, table: Table) -> Source:
        source = Source(**table["fields"], token=env.hub_token(self.environ))
        # These fill its cached properties, so the files are read from the commit that was planned.
        if table["commit"]:
            vars(source)["commit"] = table["commit"]
        if "files" in table:
            vars(source)["files"] = frozenset(table["files"])
        return source

    def _error(self, table: Table, model: Model) -> Fault:
        if "source" not in table:
            return Fault(table["problem"], table["fix"], kind=table["kind"])
        source = self._source(table["source"])
        problem = table["problem"].removeprefix(f"{source.role} ({source}) ")  # The error's class puts it back.
        if table["unreachable"]:
            return Unreachable(source, problem, table["fix"])
        return source.error(problem, table["fix"], kind=table["kind"] or self._kind_by_the_tool(source, model))

    def _kind_by_the_tool(self, source: Source, model: Model) -> str | None:
        """An older `common/` gives no kinds. The tool's planner does, if it stops at the same source."""
        try:
            plan_stack(model, self.repo, self.environ)
        except ValueError as error:
            if isinstance(error, SourceError) and str(error.source) == str(source):
                return error.kind
        return None
