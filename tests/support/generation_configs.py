"""What a checkpoint's generation_config.json may hold, for the tests of every engine."""

from support.tiny import PROMPTS, reference_ids

IGNORED = [
    {"prompt_lookup_num_tokens": 3},
    {"stop_strings": ["x"]},
    {"penalty_alpha": 0.6, "top_k": 4},
    {"max_time": 1e-9},
    {"forced_eos_token_id": 1},
    {"guidance_scale": 3.0},
    {"sequence_bias": [[[6], 100.0]]},
    {"exponential_decay_length_penalty": (1, 50.0)},
    {"token_healing": True},
    {"cache_implementation": "quantized"},
]
HONOURED = ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "forced_bos_token_id", "bos_token_id"]


def honoured_case(model, key):
    """Set `key` on the model so that it bites, and return what transformers then writes for `PROMPTS`."""
    before = [reference_ids(model, ids) for ids in PROMPTS]
    firsts = [ids[0] for ids in before if ids]
    config = {
        "suppress_tokens": {key: [*firsts, 9999]},
        "begin_suppress_tokens": {key: firsts},
        "bad_words_ids": {key: [[firsts[0]], *(ids[1:4] for ids in before if len(ids) > 3)]},
        "forced_bos_token_id": {key: 17, "begin_suppress_tokens": [17]},
        "bos_token_id": {key: 17, "decoder_start_token_id": None},
    }[key]
    vars(model.generation_config).update(config)
    after = [reference_ids(model, ids) for ids in PROMPTS]
    assert after != before or ("bos" in key and not model.config.is_encoder_decoder)
    return after
