"""What reaches a tokenizer, which is what a long text costs."""

import transformers


def watch_tokenizers(monkeypatch):
    """A list that gets the length of each text that any fast tokenizer is given."""
    lengths, encode = [], transformers.TokenizersBackend._encode_plus

    def note(texts):
        if isinstance(texts, str):
            lengths.append(len(texts))
        elif texts:
            for each in texts:
                note(each)

    def watched(tokenizer, text, text_pair=None, **options):
        note([text, text_pair])
        return encode(tokenizer, text, text_pair, **options)

    monkeypatch.setattr(transformers.TokenizersBackend, "_encode_plus", watched)
    return lengths
