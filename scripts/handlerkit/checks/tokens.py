"""Access tokens in the files that a push would publish."""

import re
from collections.abc import Iterator

from ..workspace.bundle import Bundle
from .finding import Finding

TOKEN = re.compile(r"(?:hf_(?:oauth_)?|api_org_|gh[pousr]_)([A-Za-z0-9]{30,})|github_pat_(\w{60,})", re.ASCII)
WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack", ".npy", ".npz")
CHUNK_BYTES = 2**24
WEIGHTS_SCANNED_BYTES = 2**20  # Enough for a `training_args.bin`, which can hold the trainer's token.


def find_tokens(bundle: Bundle) -> Iterator[Finding]:
    for name, path in bundle.files.items():
        if name.endswith(WEIGHTS) and path.stat().st_size > WEIGHTS_SCANNED_BYTES:
            continue
        with path.open("rb") as file:
            line = 1
            while chunk := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
                text = chunk.replace(b"\0", b"").decode("latin-1")  # UTF-16 is ASCII with NULs between.
                for match in TOKEN.finditer(text):
                    if _is_real(match):
                        number = line + text.count("\n", 0, match.start())
                        problem = "It holds an access token, which a push would put in the repo's history."
                        fix = "Revoke the token, and read a new one from a secret variable such as HF_TOKEN."
                        yield Finding("error", "token", f"{name}:{number}", problem, fix)
                line += text.count("\n")


def redact(text: str) -> str:
    return TOKEN.sub("***", re.sub(r"://[^/\s]+@", "://***@", text))


def _is_real(match: re.Match[str]) -> bool:
    """Not a placeholder of x's, and not a stretch of URL-safe base64."""
    around = match.string[max(0, match.start() - 40) : match.start()]
    in_base64 = re.fullmatch(r"[A-Za-z0-9_-]{40}", around)
    return not in_base64 and set((match[1] or match[2]).lower()) != {"x"}
