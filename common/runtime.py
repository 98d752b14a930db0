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
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from . import machine
from .files import read_text

log = logging.getLogger("handlerkit")

LOCK = "runtime.lock"
FORMAT = 1
# Python runs this in the child. A folder on PYTHONPATH does not get its .pth files read, and transformers imports
# whatever it finds, so the host's packages that the lock would break must look absent.
SITECUSTOMIZE = """import os, site, sys
sys.modules.update(dict.fromkeys({hidden!r}))
site.addsitedir(os.path.dirname(__file__))
"""


class NewerLock(ValueError):
    """A later handlerkit wrote the lock."""


def unmet(packages: Iterable[str]) -> list[str]:
    """The requirements that this interpreter's packages do not satisfy."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return list(packages)

    def fits(text: str) -> bool:
        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            return True
        try:
            return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
        except metadata.PackageNotFoundError:
            return False

    return [text for text in packages if not fits(text)]


def read_lock(folder: Path) -> tuple[dict[str, str], str]:
    """The lock's `# key: value` header, and its hashed requirements."""
    path = folder / LOCK
    if not path.is_file():
        raise ValueError(f"{path} is missing. Write it with `handlerkit lock`.")
    text = read_text(path)
    header = {key: value.strip() for key, value in re.findall(r"^# (\w+):(.*)", text, re.MULTILINE)}
    if not (found := header.get("format", "")).isdecimal():
        raise ValueError(f"{path} has no `# format:` line. Write it again with `handlerkit lock`.")
    if int(found) > FORMAT:
        raise NewerLock(f"{path} has format {found}, but this code reads {FORMAT}. Upgrade handlerkit and common/.")
    return header, "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip() and line[0] != "#")


def install(folder: Path, cache: str | None) -> Path:
    """Install `folder/runtime.lock`, once, and return the folder of packages."""
    import fcntl  # Windows has none, and the tool imports this module there too.

    header, pins = read_lock(folder)
    if absent := unmet(header.get("host", "").split()):
        raise RuntimeError(f"{LOCK} takes {', '.join(absent)} from the host, which has none. Install that there.")
    startup = SITECUSTOMIZE.format(hidden=header.get("hide", "").split())
    digest = hashlib.sha256(f"{pins}{startup}{sysconfig.get_config_var('SOABI')}".encode()).hexdigest()[:20]
    target = machine.cache_folder("runtime", cache) / digest
    with target.with_suffix(".lock").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Released however this process ends.
        if not (target / "sitecustomize.py").is_file():
            for leftover in [target, *target.parent.glob(f"{digest}-*")]:
                shutil.rmtree(leftover, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=f"{digest}-") as draft:
                (packages := Path(draft, "packages")).mkdir()
                if pins:
                    _run_installer(pins, packages)
                (packages / "sitecustomize.py").write_text(startup)
                packages.rename(target)
    log.info("The private runtime is in %s", target)
    return target


def _run_installer(pins: str, packages: Path) -> None:
    draft, started = packages.parent, time.monotonic()
    (draft / "pins.txt").write_text(pins)
    log.info("Installing the %d packages of %s", pins.count("=="), LOCK)
    if not unmet(["uv"]):
        installer = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install", "--no-compile", "--no-cache-dir"]
    command = [*installer, "--quiet", "--no-deps", "--require-hashes", "--target", str(packages), "-r", "pins.txt"]
    # The draft is the one place known to be writable, and uv can link from a cache on the same disk.
    environ = {"UV_CACHE_DIR": str(draft / "cache"), **os.environ, "TMPDIR": str(draft)}
    done = subprocess.run(command, cwd=draft, env=environ, capture_output=True, errors="replace", check=False)
    if done.returncode:
        reason = done.stderr.strip()[-2000:] or f"The installer ended with exit code {done.returncode}."
        raise RuntimeError(f"{LOCK} could not be installed into {draft.parent}:\n{reason}")
    log.info("Installed in %.1f s", time.monotonic() - started)
