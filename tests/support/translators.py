"""Translation models with a few random weights, each with its real class of tokenizer."""

import io
import json

import sentencepiece
import torch
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

TEXT = "the quick brown fox jumps over a lazy dog, and >> five << boxing wizards jump quickly_ DEFLX."
SIZES = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "max_position_embeddings": 64,
    "init_std": 1.0,
}


def _pieces(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 5), model_writer=model, vocab_size=60, hard_vocab_limit=False, minloglevel=2
    )
    path = folder / "pieces.model"
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return str(path), ["<s>", "<pad>", "</s>", "<unk>", *processor.id_to_piece(list(range(3, len(processor))))]


def _tokenizer(kind, folder):
    path, pieces = _pieces(folder)
    if kind == "marian-many":
        pieces += [">>fra<<", ">>deu<<"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    (folder / "ids.json").write_text(json.dumps(vocab))
    if kind.startswith("marian"):
        return transformers.MarianTokenizer(path, path, str(folder / "ids.json"), source_lang="en", target_lang="de")
    if kind == "m2m100":
        codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES[kind]]
        return transformers.M2M100Tokenizer(str(folder / "ids.json"), path, additional_special_tokens=codes)
    if kind == "nllb":
        return transformers.NllbTokenizer(vocab=vocab, merges=[])
    scored = [(piece, -1.0) for piece in pieces]
    return {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[kind](vocab=scored)


def translator(kind, folder, **generation):
    """Saves one in `folder`/model, and returns that path."""
    tokenizer = _tokenizer(kind, folder)
    name = {"mar": "MarianMTModel", "mba": "MBartForConditionalGeneration"}.get(kind[:3])
    model_class = getattr(transformers, name or "M2M100ForConditionalGeneration")
    tokens = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(vocab_size=max(tokenizer.get_vocab().values()) + 1, **SIZES, **tokens))
    with torch.no_grad():  # Else it would write little but languages, which are most of its vocabulary.
        model.get_input_embeddings().weight[50:] *= 0.3
    model.generation_config.update(**{"max_length": 16, **generation})
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return folder / "model"
