"""What `[hardware]` and `[deploy]` ask for that the platform would refuse or ignore. `deploy` applies these too."""

import argparse
import ast
import re
from collections.abc import Iterator, Mapping

from ..common.manifest import FILENAME, Deploy, Hardware
from ..errors import Failure
from .code.reading import string_literals
from .finding import Finding
from .subject import Subject

API_KEY = "API_KEY"
AUDIENCES = {
    "private": "its owner and their organisation",
    "authenticated": "anyone with a Hugging Face account",
    "public": "anyone, with no token",
}
MIN_IDLE_MINUTES, MAX_IDLE_MINUTES = 15, 2880


def check_endpoint(subject: Subject) -> Iterator[Finding]:
    whole = subject.manifest
    manifests = {"": whole} | {f"In stages.{name}, ": whole.staged(name) for name in whole.stages}
    reported = set()
    for where, manifest in manifests.items():
        deploy = manifest.deploy
        faults = list(setting_faults(manifest.hardware, deploy))
        has_key = API_KEY in deploy.secrets or deploy.variables.get(API_KEY)
        is_own = deploy.server == "platform" and reads_key(subject.reached)
        if has_key and deploy.server != "handlerkit" and deploy.access != "private" and not is_own:
            faults.append(unchecked_key(deploy.server, deploy.access))
        for fault in faults:
            if fault.problem not in reported:  # Not again for each stage that inherits it.
                reported.add(fault.problem)
                yield Finding("error", fault.kind, FILENAME, where + fault.problem, fault.fix)


def setting_faults(hardware: Hardware, deploy: Deploy) -> Iterator[Failure]:
    minutes = hardware.scale_to_zero_minutes
    if not hardware.min_replicas and not MIN_IDLE_MINUTES <= minutes <= MAX_IDLE_MINUTES:
        yield Failure(
            f"scale_to_zero_minutes is {minutes}, but the platform takes {MIN_IDLE_MINUTES} to {MAX_IDLE_MINUTES:,}.",
            "Change it under [hardware]. With min_replicas = 1, the endpoint never sleeps.",
            kind="idle-limit",
        )
    if deploy.args and deploy.server != "vllm":
        yield Failure(
            f"deploy.args is set, but the server is {deploy.server!r}. Only vLLM takes arguments.",
            "Remove it. The other servers are set up through `variables`.",
            kind="server-args",
        )
    elif deploy.args:
        try:
            read_vllm_args(deploy.args)
        except Failure as fault:
            yield fault


def unchecked_key(server: str, access: str) -> Failure:
    return Failure(
        f"The server {server!r} does not check {API_KEY}, so the endpoint admits {AUDIENCES.get(access, access)}.",
        f'Use server = "handlerkit", which checks it, or access = "private". If no key is meant, take {API_KEY} out '
        "of endpoint.toml, and out of the settings of an endpoint that exists.",
        kind="key-unchecked",
    )


def reads_key(trees: Mapping[str, ast.Module]) -> bool:
    """Whether a handler has its own use for API_KEY: as a setting, or by name, as a hand-written one would."""
    for path, tree in trees.items():
        if not path.startswith("common/") and API_KEY in string_literals([tree]):
            return True
        if not path.startswith("common/server/") and API_KEY in dict(declared_variables(tree)):
            return True
    return False


def declared_variables(tree: ast.Module) -> Iterator[tuple[str, bool]]:
    """Each variable that a dataclass field reads, and whether the field is marked as secret."""
    for owner in ast.walk(tree):
        if not isinstance(owner, ast.ClassDef):
            continue
        is_settings = any("Settings" in name for name in [owner.name, *map(ast.unparse, owner.bases)])
        for field in owner.body:
            if not isinstance(field, ast.AnnAssign):
                continue
            options = {each.arg: getattr(each.value, "value", None) for each in getattr(field.value, "keywords", [])}
            name = ast.unparse(field.target).upper() if is_settings else options.get("env")
            if isinstance(name, str):
                yield name, bool(options.get("secret"))


def read_vllm_args(args: list[str]) -> tuple[set[str], argparse.Namespace]:
    """The flags among `[deploy] args`, spelt with hyphens, and the values that the platform must be told too."""
    flags, words = set(), []
    for word in args:
        flag, equals, value = word.partition("=")
        if re.match(r"--?[a-zA-Z]", flag):
            flag = flag.replace("_", "-")  # vLLM takes both.
            if " " in flag:
                raise _bad_args(f"has {word!r} as one word")
            flags.add(flag)
        elif not flags:
            raise _bad_args(f"starts with {word!r}, which is not a flag")
        words.append(flag + equals + value)
    if "--api-key" in flags:
        problem = "deploy.args has --api-key, which would be published with the repo, and guards only some routes."
        raise Failure(problem, f'Use access = "private", or server = "handlerkit" with {API_KEY}.', kind="server-args")

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int)
    parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
    parser.add_argument("--pipeline-parallel-size", "-pp", type=int, default=1)
    try:
        return flags, parser.parse_known_args(words)[0]
    except argparse.ArgumentError as error:
        raise _bad_args(f"is wrong at its {error}") from None


def _bad_args(problem: str) -> Failure:
    fix = 'Write each flag and each value as a string of its own: ["--max-model-len", "4096"].'
    return Failure(f"deploy.args {problem}.", fix, kind="server-args")
