"""Seeded tiny models of each family, with weights large enough for attention to decide the logits."""

import torch
import transformers
from transformers import AutoConfig

VOCABULARY = 96
# The cache keeps 24 tokens exact. Both of these are well beyond that, so that attention reads mostly codes.
PROMPT = 96
WINDOW = 64
IMAGE_TOKEN = 2

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GQA = _SIZES | {"num_key_value_heads": 2}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
_LATENT = (
    _SIZES
    | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 16, "kv_lora_rank": 512}
    | {"qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 16}
)
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_ENCODER_DECODER = {"vocab_size": VOCABULARY, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# The name in the docs: the model type and its config.
FAMILIES = {
    "Llama": ("llama", _GQA),
    "Mistral": ("mistral", _GQA | {"sliding_window": WINDOW}),
    "Qwen 2": ("qwen2", _GQA),
    "Qwen 3": ("qwen3", _GQA | {"head_dim": 32}),
    "Phi-3": ("phi3", _GQA),
    "GPT-2": ("gpt2", _SIZES),
    "GPT-NeoX": ("gpt_neox", _SIZES),
    "GPTBigCode": ("gpt_bigcode", _SIZES | {"multi_query": True}),
    # Every token takes all experts: a router's close call would flip on any rounding.
    "Mixtral": ("mixtral", _GQA | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "Gemma 2": ("gemma2", _GQA | _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}),
    "Gemma 3": ("gemma3_text", _GQA | _MIXED | {"query_pre_attn_scalar": 16}),
    "Gemma 3n": (
        "gemma3n_text",
        _GQA | _MIXED | _SHARED_KV | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4},
    ),
    "Gemma 4": ("gemma4_text", _GQA | _MIXED | _SHARED_KV | {"head_dim": 256, "global_head_dim": 512}),
    "gpt-oss": ("gpt_oss", _GQA | _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "DeepSeek V3": ("deepseek_v3", _LATENT),
    "MiniCPM3": (
        "minicpm3",
        _LATENT | {"kv_lora_rank": 64, "qk_rope_head_dim": 16, "scale_emb": 1, "scale_depth": 1.4},
    ),
    "GLM 4 MoE Lite": ("glm4_moe_lite", _LATENT | {"mlp_layer_types": ["dense"] * 2, "v_head_dim": 32}),
    "DiffLlama": ("diffllama", _GQA),
    "Qwen 3.5": (
        "qwen3_5_text",
        _GQA | _LINEAR | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "Qwen 4": (
        "qwen4_text",
        _GQA
        | _LINEAR
        | {"head_dim": 256, "layer_types": ["linear_attention", "indexed_attention"]}
        | {"indexer_n_heads": 4, "indexer_budget": 48},
    ),
    "DeepSeek V3.2": ("deepseek_v32", _LATENT | {"index_n_heads": 32, "index_topk": 48}),
    "Falcon-H1": (
        "falcon_h1",
        _GQA | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8},
    ),
    "BLOOM": ("bloom", _SIZES),
    "LLaVA": (
        "llava",
        {
            "text_config": _GQA | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
            "image_token_index": IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
    "T5": ("t5", _ENCODER_DECODER | {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 4, "eos_token_id": None}),
    "Whisper": (
        "whisper",
        _ENCODER_DECODER
        | {f"{side}_layers": 2 for side in ("encoder", "decoder")}
        | {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
        | {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
        | {"num_mel_bins": 8, "max_source_positions": PROMPT, "begin_suppress_tokens": None}
        | {"bos_token_id": 1, "eos_token_id": 2},
    ),
}
_AUTO_CLASSES = {
    "LLaVA": "AutoModelForImageTextToText",
    "T5": "AutoModelForSeq2SeqLM",
    "Whisper": "AutoModelForSpeechSeq2Seq",
}
# SDPA has no softcap, which older releases of transformers ignore.
_EAGER_BY_DEFAULT = {"Gemma 2"}


def tiny_model(family="Llama", attention=None, device="cpu", dtype=torch.float32, seed=0, **changes):
    model_type, settings = FAMILIES[family]
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **settings | changes)
    attention = attention or ("eager" if family in _EAGER_BY_DEFAULT else None)
    auto_class = getattr(transformers, _AUTO_CLASSES.get(family, "AutoModelForCausalLM"))
    return make_attention_matter(auto_class.from_config(config, attn_implementation=attention)).to(device, dtype)


def make_attention_matter(model):
    model_type = model.config.model_type
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        if name.endswith(("sinks", "relative_attention_bias.weight")):
            parameter.normal_(3.0, 2.0)  # A sink has to weigh against a whole prompt.
        elif parameter.ndim >= 2 and "conv" not in name and (model_type != "t5" or not name.endswith("q.weight")):
            parameter.normal_(0, max(parameter.shape[-1], 64) ** -0.5)  # Scores of about unit size.
        elif name.endswith("q_norm.weight") and model_type in ("gemma3n_text", "gemma4_text"):
            parameter.fill_(len(parameter) ** -0.5)  # These do not scale their scores.
    return model


def prompts(family="Llama", batch=1, length=PROMPT, padding=0, device="cpu"):
    """Model inputs, the first of them left-padded. Each repeats itself, so that prompt lookup finds candidates."""
    generator = torch.Generator().manual_seed(1)
    if family == "Whisper":
        return {"input_features": torch.randn(batch, 8, 2 * PROMPT, generator=generator).to(device)}
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    ids[:, -2:] = ids[:, -7:-5]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["input_ids"][0, :padding] = inputs["attention_mask"][0, :padding] = 0
    if family == "LLaVA":
        ids[:, -12:-8] = IMAGE_TOKEN
        inputs["pixel_values"] = torch.randn(batch, 3, 8, 8, generator=generator)
    return {name: tensor.to(device) for name, tensor in inputs.items()}
