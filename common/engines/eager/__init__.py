"""The torch engine: any model that transformers can generate with, on any device."""
