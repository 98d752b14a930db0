"""Which package provides a module. The two names often differ, and no index says how."""

import functools
import re
import sys
from collections.abc import Iterable
from importlib import metadata

from packaging.utils import canonicalize_name

# The container's Python has these, whichever Python runs the tool.
STANDARD_LIBRARY = sys.stdlib_module_names | {"__main__", "aifc", "audioop", "cgi", "distutils", "imghdr", "sndhdr"}
PROVIDERS = {
    "attr": ["attrs"],
    "Bio": ["biopython"],
    "bs4": ["beautifulsoup4"],
    "Crypto": ["pycryptodome"],
    "cv2": ["opencv-python-headless", "opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless"],
    "fitz": ["pymupdf"],
    "functorch": ["torch"],
    "git": ["gitpython"],
    "hydra": ["hydra-core"],
    "nemo": ["nemo-toolkit"],
    "open_clip": ["open-clip-torch"],
    "paddle": ["paddlepaddle", "paddlepaddle-gpu"],
    "PIL": ["pillow"],
    "pkg_resources": ["setuptools"],
    "skimage": ["scikit-image"],
    "sklearn": ["scikit-learn"],
    "torchgen": ["torch"],
    "TTS": ["coqui-tts"],
    "whisper": ["openai-whisper"],
    "yaml": ["pyyaml"],
}


def provided(module: str, packages: Iterable[str]) -> bool:
    """Whether one of the packages, by canonical name, provides a top-level module."""
    name, packages = canonicalize_name(module), set(packages)
    if packages & {name, f"py{name}", f"python-{name}", f"{name}-python", *PROVIDERS.get(module, ())}:
        return True
    if module == "google":  # A namespace. The container has only its protobuf.
        return any(each.startswith(("google-", "googleapis-")) for each in packages)
    # Builds such as `faiss-cpu`, and parts of a namespace such as `pyannote-audio`.
    variant = re.compile(rf"{name}-(cpu|gpu|cu\d+|cuda\w*|binary|headless|nightly|audio|core|cloud-.*)")
    return any(map(variant.fullmatch, packages))


def known_providers(module: str) -> list[str]:
    """The packages known to provide a module, from the table or from what is installed here."""
    if module == "google":
        return []
    return PROVIDERS.get(module) or [canonicalize_name(name) for name in _installed().get(module, ())]


def is_known(package: str) -> bool:
    """Whether `known_providers` covers a package's modules."""
    return any(package == canonicalize_name(name) for names in (_installed() | PROVIDERS).values() for name in names)


@functools.cache  # It reads every installed package's file list.
def _installed() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())
