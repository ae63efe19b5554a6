"""Tiny seeded models, a tokenizer and texts for calibrating and evaluating."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedTokenizerFast

VOCABULARY = 64
WORDS = [f"w{number}" for number in range(VOCABULARY - 4)] + ["café"]
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "initializer_range": 0.1,
}
_GQA = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 16}
_FAMILIES = {
    "llama": _GQA,
    "gpt2": {"n_positions": 64},
    "diffllama": _GQA,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "gemma3_text": _GQA | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": _GQA | {"layer_types": ["conv", "full_attention"]},
    "gemma3n_text": _GQA
    | {
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "activation_sparsity_pattern": [0.0] * 3,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "youtu": {  # Latent attention.
        "num_key_value_heads": 4,
        "intermediate_size": 64,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "t5": {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 1},
}
FAMILIES = list(_FAMILIES)


def tiny_model(family="llama"):
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(family, **_COMMON | _FAMILIES[family])).eval()
    if family == "llama":  # Heads and layers of very different sizes, so that a swap shows.
        with torch.no_grad():
            for index, layer in enumerate(model.model.layers):
                layer.self_attn.k_proj.weight[:16] *= 0.2 / (1 + index)
                layer.self_attn.v_proj.weight[16:] *= 0.1 * (1 + index)
    return model


def tiny_tokenizer(adds_bos=False):
    tokens = ["<s>", "</s>", "<unk>", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "removed")  # Any other white space gives an unknown word.
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template="{% for message in messages %}<s> {{ message.content }} </s> {% endfor %}",
    )


def some_texts(*lengths, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=length)) for length in lengths]


def saved_model(folder, family="llama", **options):
    tiny_model(family).save_pretrained(folder, **options)
    tiny_tokenizer().save_pretrained(folder)
    return folder
