"""`endpoint.toml`: a handler's repo, model stack, packages, hardware and demo."""

import dataclasses
import posixpath
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .errors import Fault, require_format
from .fields import field, parse_table
from .files import read_text

__all__ = ["Adapter", "Manifest", "Model", "Quantization", "load_manifest"]

FILENAME = "endpoint.toml"
FORMAT = 1

Quantization = Literal["auto", "4bit", "8bit", "none"]
Access = Literal["private", "authenticated", "public"]
Server = Literal["platform", "handlerkit", "vllm"]


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """`[[model.adapters]]`: one PEFT adapter. They are applied in order."""

    name: str = field(help="What requests and logs call the adapter.")
    source: str = field(
        ".", "A Hub id, `id@revision`, a folder, `.` for the handler's own repo, or `@base` for the base's."
    )
    subfolder: str = field("", "Where the adapter lies inside its source.")
    env: str | None = field(
        None, "A variable that replaces `source` and `subfolder`. Set to `none`, it drops the adapter."
    )
    merge: bool | None = field(
        None, "True merges it into the weights; false leaves it attached, for requests to choose. Unset: always on."
    )
    extra_weights: list[str] = field([], "Files beside the adapter whose tensors replace the base's.")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+", self.name):
            raise Fault(
                f"An adapter's name is {self.name!r}, but may hold only letters, digits, _ and -.", "Rename it."
            )


@dataclass(frozen=True, kw_only=True)
class Model:
    """`[model]` or `[models.NAME]`: a stack that start-up loads and `check` inspects."""

    base: str | None = field(None, "A Hub id, `id@revision` or a folder. Unset: the base that the first adapter names.")
    repo_type: Literal["model", "dataset", "space"] = field("model", "The kind of Hub repo that holds the base.")
    auto_class: str = field("AutoModelForCausalLM", "The transformers class that loads the base.")
    task: str | None = field(None, "The Hub's name for what it does, such as `token-classification`. Starters read it.")
    tokenizer: str | None = field(
        None, "Where the tokenizer comes from, written like `source`. Unset: the last part of the stack that has one."
    )
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = field(
        "auto", "`auto` is float32, but on a GPU halves a model that writes text or was saved in half precision."
    )
    device_map: str | dict[str, Any] = field("auto", "`auto` spreads over the GPUs, if any; or a device, or a table.")
    quantization: Quantization = field("none", "bitsandbytes. `auto` is 4-bit on a GPU and none on a CPU.")
    merge_quantized: bool = field(False, "Allow merging into a quantised base, which changes the output.")
    adapters: list[Adapter] = field([], "PEFT adapters, in order.")
    already_merged: bool = field(False, "The base's weights already hold the adapter that lies beside them.")
    renames: dict[str, str] = field(
        {},
        "For adapters saved under other key names: regular expressions and their replacements. The first match wins.",
    )
    ignore_keys: list[str] = field([], "Regular expressions for tensors of the base that may go unused.")

    def __post_init__(self) -> None:
        names = [adapter.name for adapter in self.adapters]
        for name in names:
            if names.count(name) > 1:
                raise Fault(f"A model's adapters have the name {name!r} twice.", "Give each adapter its own.")
        for pattern in self.ignore_keys:
            try:
                re.compile(pattern)
            except re.error as error:
                raise Fault(f"ignore_keys has {pattern!r}, which is invalid: {error}.", "Correct it.") from None
        for pattern, replacement in self.renames.items():
            try:
                re.sub(pattern, replacement, "")
            except re.error as error:
                problem = f"renames has the rule {pattern!r}, which is invalid: {error}."
                raise Fault(problem, "Correct the regular expression or its replacement.") from None

    @property
    def sources(self) -> list[str]:
        """The Hub ids and folders that it names, as they are written."""
        named = [self.base, self.tokenizer, *(adapter.source for adapter in self.adapters)]
        return [source for source in named if source]

    @property
    def folders(self) -> set[str]:
        """Whatever it names that may be a folder of the handler's repo. The top is `.`."""
        of_adapters = [posixpath.join(adapter.source, adapter.subfolder) for adapter in self.adapters]
        return {posixpath.normpath(source) for source in (self.base, self.tokenizer, *of_adapters) if source}

    @property
    def name(self) -> str:
        """The NAME of `[models.NAME]`, and empty for any other."""
        return ""

    @property
    def prefix(self) -> str | None:
        """What stands before BASE_MODEL and its kin in this model's variables. None if no variable applies to it."""
        if self.base is None and not self.adapters:  # It names no weights, so it has only the main model's.
            return ""
        return None

    @property
    def is_main(self) -> bool:
        return self.prefix == ""

    @property
    def takes_undeclared(self) -> bool:
        """Whether weights or an adapter that merely lie at the top of the handler's repo are this model's."""
        return self.is_main


@dataclass(frozen=True, kw_only=True)
class _DeclaredModel(Model):
    """One of the manifest's. A copy by `dataclasses.replace` is that model too, unless it names another base."""

    declared_name: str
    declared_base: str | None
    top_is_taken: bool  # A named model lies at the top of the repo.

    @classmethod
    def of(cls, model: Model, name: str, *, top_is_taken: bool) -> "_DeclaredModel":
        keys = {key.name: getattr(model, key.name) for key in dataclasses.fields(Model)}
        return cls(**keys, declared_name=name, declared_base=model.base, top_is_taken=top_is_taken)

    @property
    def name(self) -> str:
        return self.declared_name

    @property
    def prefix(self) -> str | None:
        if self.base != self.declared_base:
            return None
        return f"{self.name.upper()}_" if self.name else ""

    @property
    def takes_undeclared(self) -> bool:
        return self.is_main and not self.top_is_taken


class _Models(dict[str, Model]):
    def __missing__(self, name: str) -> Model:
        problem = f"{FILENAME} has no [models.{name}]. Its named models are {list(self) or 'none'}."
        raise Fault(problem, "Declare it there, or correct the name.", kind="unknown-model")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """`[runtime]`: what the handler runs on."""

    packages: list[str] = field([], "Requirements, as pip writes them. `handlerkit lock` resolves them.")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """`[hardware]`: what `deploy` rents, and what `check` measures the model against."""

    vendor: str = field("aws", "The cloud.")
    region: str = field("us-east-1", "The cloud's region.")
    accelerator: Literal["cpu", "gpu"] = field("cpu", "The kind of instance.")
    instance_type: str = field("intel-spr", "As the dashboard names it, such as `nvidia-l4`.")
    instance_size: str = field("x2", "As the dashboard names it.")
    memory_gb: float | None = field(None, "Memory for the weights: the GPUs' together, or the CPU instance's.", gt=0)
    min_replicas: int = field(0, "0 lets the endpoint sleep, unbilled.", ge=0)
    max_replicas: int = field(1, "The most replicas to scale out to.", ge=1)
    scale_out_at: float | None = field(
        None, "Add a replica above this many pending requests per replica. Unset: chosen for the server.", gt=0
    )
    scale_to_zero_minutes: int = field(15, "Idle time before it sleeps, when `min_replicas` is 0.", ge=1)

    def __post_init__(self) -> None:
        if self.min_replicas > self.max_replicas:
            raise Fault(f"hardware.min_replicas is {self.min_replicas}, above max_replicas.", "Raise max_replicas.")


@dataclass(frozen=True, kw_only=True)
class Deploy:
    """`[deploy]`: the endpoint."""

    name: str | None = field(None, "The endpoint's name. Unset: the handler's, with hyphens.")
    access: Access = field(
        "private", "Who may call it: you and your organisation, anyone with a Hugging Face account, or anyone."
    )
    server: Server = field(
        "platform", "What answers HTTP: the platform's server, the bundle's own, or the platform's vLLM container."
    )
    image: str | None = field(None, "The container image of a `server` other than `platform`. Unset: the usual one.")
    args: list[str] = field([], "More arguments for vLLM. A flag given here replaces the one that `deploy` would pass.")
    drop_code: bool = field(False, "Deploy on `vllm` although the handler has code of its own, which will not run.")
    variables: dict[str, str] = field(
        {}, "Its environment variables, as strings. `run`, `serve` and `check` apply them too."
    )
    secrets: list[str] = field([], "Names of secret variables. `deploy` reads their values from its own environment.")

    def with_server(self, server: Server | None) -> "Deploy":
        """An `image` or `args` that were chosen for one server are no use to another."""
        if server is None or server == self.server:
            return self
        image = self.image if self.server == "platform" else None
        args = [] if self.server == "vllm" else self.args
        return dataclasses.replace(self, server=server, image=image, args=args)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """`[stages.NAME]`: another endpoint of the same repo, and how it differs."""

    hardware: dict[str, Any] = field({}, "Keys of `[hardware]`. Each replaces the one there.")
    deploy: dict[str, Any] = field({}, "Keys of `[deploy]`, likewise. `variables` are replaced one by one.")


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """`[bundle]`: which of the folder's files are shipped. Patterns are written as in .gitignore."""

    include: list[str] = field(
        [],
        "The handler's own files: pushed whatever their size or name, and though git ignores them or they hold a key.",
    )
    exclude: list[str] = field([], "Files to leave out. It wins over `include`.")


@dataclass(frozen=True, kw_only=True)
class Demo:
    """`[demo]`: the stand-in that `--demo` loads. A `demo.py` beside the manifest can build one."""

    variables: dict[str, str] = field({}, "Variables that select the stand-in.")
    note: str = field("", "Shown whenever the demo starts.")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = field(FORMAT, "The version of this file's format.", ge=1)
    summary: str = field("", "One line about the handler.")
    repo: str | None = field(None, "The Hub repo to push to, as `owner/name`, or `name` under the token's user.")
    model: Model | None = None
    models: dict[str, Model] = dataclasses.field(default_factory=dict)
    runtime: Runtime = dataclasses.field(default_factory=Runtime)
    hardware: Hardware = dataclasses.field(default_factory=Hardware)
    deploy: Deploy = dataclasses.field(default_factory=Deploy)
    bundle: Bundle = dataclasses.field(default_factory=Bundle)
    demo: Demo = dataclasses.field(default_factory=Demo)
    stages: dict[str, Stage] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._declare_models()
        self._require_own_variables()
        for name in self.stages:
            if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name):
                raise Fault(f"{name!r} cannot name a stage.", "Use lower-case letters, digits and hyphens.")
            self.staged(name)  # A mistake in one stage shows at once, not on the day that it is deployed.

    def _declare_models(self) -> None:
        is_taken = any("." in dataclasses.replace(model, tokenizer=None).folders for model in self.models.values())
        if self.model:
            object.__setattr__(self, "model", _DeclaredModel.of(self.model, "", top_is_taken=is_taken))
        named = {name: _DeclaredModel.of(model, name, top_is_taken=is_taken) for name, model in self.models.items()}
        object.__setattr__(self, "models", _Models(named))

    def _require_own_variables(self) -> None:
        """A variable that two models read would replace a part of both."""
        for name in self.models:
            if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
                raise Fault(f"{name!r} cannot name a model.", "Use lower-case letters, digits and underscores.")
            if name.rpartition("_")[2] == "adapter":
                raise Fault(f"{name!r} cannot name a model, since ADAPTER_BASE_MODEL has a meaning.", "Rename it.")
        readers: dict[str, Model] = {}
        for model in self.stacks:
            for adapter in model.adapters:
                if adapter.env and readers.setdefault(adapter.env, model) is not model:
                    raise Fault(f"Adapters of two models have env = {adapter.env!r}.", "Give each its own variable.")

    @property
    def stacks(self) -> list[Model]:
        """`[model]`, if there is one, and each `[models.NAME]`."""
        return [model for model in (self.model, *self.models.values()) if model]

    @property
    def deploys(self) -> list[Deploy]:
        """The endpoint's `[deploy]`, and each stage's. One bundle serves them all."""
        return [self.deploy, *(self.staged(name).deploy for name in self.stages)]

    @property
    def servers(self) -> set[Server]:
        return {deploy.server for deploy in self.deploys}

    def staged(self, name: str) -> "Manifest":
        """With that stage's keys laid over `[hardware]` and `[deploy]`. The endpoint's name is not inherited."""
        stage = self.stages[name]
        inherited = self.deploy.with_server(stage.deploy.get("server"))
        hardware_table = dataclasses.asdict(self.hardware) | stage.hardware
        deploy_table = dataclasses.asdict(inherited) | {"name": None} | stage.deploy
        try:
            hardware = parse_table(Hardware, hardware_table, "hardware.")
            deploy = parse_table(Deploy, deploy_table, "deploy.")
        except Fault as error:
            raise Fault(f"In stages.{name}, {error.problem}", error.fix) from None
        deploy = dataclasses.replace(deploy, variables=self.deploy.variables | deploy.variables)
        return dataclasses.replace(self, hardware=hardware, deploy=deploy, stages={})


def load_manifest(folder: Path) -> Manifest:
    """The folder's manifest; all defaults if it has none."""
    path = folder / FILENAME
    if not path.is_file():
        return Manifest()
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise Fault(f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    require_format(path, table.get("format"), FORMAT)
    try:
        manifest: Manifest = parse_table(Manifest, table)
    except Fault as error:
        raise Fault(f"{path}: {error.problem}", error.fix) from None
    return manifest
