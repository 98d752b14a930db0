"""The architectures whose modules have other names in memory, and so in a new adapter, than in their files."""

from collections.abc import Mapping
from typing import Any

# Of transformers 5.18.0, with whose conversion table a test compares them.
_NAMES = """
altclip audio-spectrogram-transformer axk2 beit clip_text_model clipseg_text_model cohere_asr conditional_detr
cosmos3_edge cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr deit detr dinov2 dinov2_with_registers emu3
ernie4_5_moe ernie4_5_vl_moe esm exaone_moe gemma4_unified glm5_next glm5_next_text gpt_neox granitemoe
granitemoehybrid granitemoeshared gte hrm_text hunyuan_vl hy_v3 hy_v4 hyperclovax_vision_v2 ijepa inkling_mm_model
jina_embeddings_v3 kimi_k25 kimi_linear laguna lw_detr metaclip_2_text_model mimo_v2_flash minimax_m3_vl nemotron_h
nemotron_h_omni nomic_bert olmo_hybrid paddleocr_vl phimoe pi0 pixio pp_doclayout_v2 pp_doclayout_v3 qianfan_ocr
qwen4_exp_text radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video sapiens2 segformer siglip2_text_model
siglip_text_model step3p5_vision step3p7 swin t5gemma2_encoder timesfm2_5 tipsv2 tipsv2_dpt tipsv2_text_model
tipsv2_vision_model videomae vit vit_mae vit_msn vivit yolos
"""
RENAMED_TYPES = frozenset(_NAMES.split())


def renames_modules(config: Mapping[str, Any]) -> bool:
    """Whether config.json is of such an architecture, or has one as a part."""
    parts = [part for part in config.values() if isinstance(part, dict)]
    return any(str(part.get("model_type")) in RENAMED_TYPES for part in (config, *parts))
