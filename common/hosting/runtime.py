"""Whether the host's packages fit, and the private folder of packages for when they do not."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from .. import machine
from ..errors import Fault, require_format
from ..files import read_text
from . import inventory

log = logging.getLogger("handlerkit")

LOCK = "runtime.lock"
SERVER_LOCK = "server.lock"  # In the same format. It needs nothing of the host but torch and numpy.
FORMAT = 1
# Python runs this in the child. A folder on PYTHONPATH does not get its .pth files read. The host's packages that the
# lock would break must look absent: transformers imports any module that it finds, and torchmetrics any with a version.
SITECUSTOMIZE = """import os, site, sys
from importlib.metadata import Distribution

hidden = {hidden!r}
sys.modules.update(dict.fromkeys(hidden))
packages = [name.replace("sklearn", "scikit-learn") for name in hidden]
discover = Distribution.discover
Distribution.discover = staticmethod(lambda **query: (each for each in discover(**query) if each.name not in packages))
site.addsitedir(os.path.dirname(__file__))
"""


class NewerLock(Fault):
    """A later handlerkit wrote the lock."""


class _InstallFailed(Fault, RuntimeError):
    kind = "install-failed"


def unmet(packages: Iterable[str]) -> list[str]:
    """The requirements that this interpreter's packages do not satisfy."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return list(packages)

    def fits(text: str) -> bool:
        try:
            requirement = Requirement(text)
            if requirement.marker and not requirement.marker.evaluate():
                return True
        except (KeyError, ValueError):
            problem = f"runtime.packages has {text!r}, which is not a requirement that can be evaluated."
            raise Fault(problem, "`handlerkit check` says what is wrong with it.") from None
        try:
            return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
        except metadata.PackageNotFoundError:
            return False

    return [text for text in packages if not fits(text)]


def read_lock(folder: Path, name: str = LOCK) -> tuple[dict[str, str], str]:
    """The lock's `# key: value` header, and its hashed requirements."""
    path = folder / name
    if not path.is_file():
        raise Fault(f"{path} is missing.", "Write it with `handlerkit lock`.")
    text = read_text(path)
    header = {key: value.strip() for key, value in re.findall(r"^# (\w+):(.*)", text, re.MULTILINE)}
    found = header.get("format", "")
    if not found.isdecimal():
        raise Fault(f"{path} has no `# format:` line.", "Write it again with `handlerkit lock`.")
    require_format(path, int(found), FORMAT, error=NewerLock)
    pins = [line.rstrip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    return header, "".join(f"{line}\n" for line in pins)


def install(folder: Path, cache: str | None, name: str = LOCK) -> Path:
    """Install a lock of the folder, unless an intact install is cached, and return the folder of packages."""
    import fcntl  # Windows has none, and the tool imports this module there too.

    header, pins = read_lock(folder, name)
    absent = [each for each in header.get("host", "").split() if not _is_installed(each)]
    if absent:
        raise _InstallFailed(f"{name} takes {', '.join(absent)} from the host, which has none.", "Install that there.")
    startup = SITECUSTOMIZE.format(hidden=header.get("hide", "").split())
    digest = hashlib.sha256(f"{pins}{startup}{sysconfig.get_config_var('SOABI')}".encode()).hexdigest()[:20]
    target = machine.cache_folder("runtime", cache) / digest
    with target.with_suffix(".lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Released however this process ends.
        if not _is_intact(target):
            _build(target, name, pins, startup)
    log.info("The private runtime is in %s", target)
    return target


def hosting_environ(environ: Mapping[str, str], *folders: Path) -> dict[str, str]:
    """For a new process that looks in `folders` first, and loads the handler itself."""
    search = [*map(str, folders), environ.get("PYTHONPATH", "")]
    return {**environ, "HANDLER_RUNTIME": "host", "PYTHONPATH": os.pathsep.join(filter(None, search))}


def _is_installed(package: str) -> bool:
    """Unlike `unmet`, it works on a host without `packaging`."""
    return bool(list(metadata.distributions(name=package)))


def _is_intact(target: Path) -> bool:
    if not target.is_dir():
        return False
    damaged = inventory.find_damage(target)
    if damaged:
        log.warning("Rebuilding the private runtime, since %s is missing or changed", target / damaged)
    return not damaged


def _build(target: Path, name: str, pins: str, startup: str) -> None:
    for leftover in target.parent.glob(f"{target.name}-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{target.name}-") as draft:
        packages = Path(draft, "packages")
        packages.mkdir()
        if pins:
            _run_installer(name, pins, packages)
        (packages / "sitecustomize.py").write_text(startup)
        inventory.write(packages)
        if target.exists():  # Only now, since another handler may be running from it.
            target.rename(Path(draft, "damaged"))
        packages.rename(target)


def _run_installer(name: str, pins: str, packages: Path) -> None:
    draft, started = packages.parent, time.monotonic()
    (draft / "pins.txt").write_text(pins)
    log.info("Installing the %d packages of %s", pins.count("=="), name)
    options = ["--quiet", "--no-deps", "--require-hashes", "--target", str(packages), "-r", "pins.txt"]
    command = [*_installer(draft), *options]
    environ = {**os.environ, "TMPDIR": str(draft)}  # The draft is the one place known to be writable.
    if "UV_CACHE_DIR" in environ:
        environ["UV_LINK_MODE"] = "copy"  # Through a link, damage would reach the cache that a rebuild reads.
    else:
        environ["UV_CACHE_DIR"] = str(draft / "cache")
    done = subprocess.run(command, cwd=draft, env=environ, capture_output=True, errors="replace", check=False)
    if done.returncode:
        reason = done.stderr.strip()[-2000:] or f"The installer ended with exit code {done.returncode}."
        raise _InstallFailed(
            f"{name} could not be installed into {draft.parent}:\n{reason}\n",
            "Check the disk's free space and the access to a package index, or run `handlerkit lock` again.",
        )
    shutil.rmtree(draft / "cache", ignore_errors=True)  # Later, it would change the linked files' ctime.
    log.info("Installed in %.1f s", time.monotonic() - started)


def _installer(draft: Path) -> list[str]:
    if _is_installed("uv"):
        return [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    uv = shutil.which("uv")
    if uv:
        return [uv, "pip", "install", "--python", sys.executable]
    return [_python_with_pip(draft), "-m", "pip", "install", "--no-compile", "--no-cache-dir"]


def _python_with_pip(draft: Path) -> str:
    if _is_installed("pip"):
        return sys.executable
    if subprocess.run([sys.executable, "-m", "venv", draft / "pip"], capture_output=True, check=False).returncode:
        raise _InstallFailed("This Python has neither uv nor pip, and cannot provide pip itself.", "Install either.")
    return str(draft / "pip/bin/python")
