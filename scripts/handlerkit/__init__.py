"""Build, check, push and deploy Hugging Face Inference Endpoints handlers."""

__version__ = "0.2.0"
