"""Writes a line of text for each file that a line of its input names. It runs in faster-whisper's own environment."""

import sys
import tempfile

from ctranslate2.converters import TransformersConverter
from faster_whisper import WhisperModel

source, precision, threads = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    TransformersConverter(source, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(folder, force=True)
    model = WhisperModel(folder, device="cpu", compute_type=precision, cpu_threads=int(threads))
for line in sys.stdin:
    segments, _ = model.transcribe(line.strip(), beam_size=1, temperature=0, vad_filter=True)
    sys.stdout.write("".join(segment.text for segment in segments) + "\n")
    sys.stdout.flush()
