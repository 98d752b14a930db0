"""Build, check, push and deploy Hugging Face Inference Endpoints handlers."""

import sys

from ._moved import OldPaths

__version__ = "0.2.0"

sys.meta_path.append(OldPaths())
