"""Checkpoints of nothing but a config and scales, laid out as each producer does."""

import json

import torch
from safetensors.torch import save_file

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 64,
    "dtype": "bfloat16",
}
ATTENTION = "model.layers.{}.self_attn"
KEY_SCALES = ((0.5, 0.25), (0.125, 2.0))
VALUE_SCALES = ((3.0, 0.75), (1.5, 0.0625))


def scheme(**changes):
    arguments = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True, "dynamic": False}
    return {"quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": arguments | changes}}


def per_layer(member, rows, module=ATTENTION, dtype=torch.float32):
    return {f"{module.format(layer)}.{member}": torch.tensor(row, dtype=dtype) for layer, row in enumerate(rows)}


def head_scales(module=ATTENTION):
    return per_layer("k_scale", KEY_SCALES, module) | per_layer("v_scale", VALUE_SCALES, module)


def write_json(path, content):
    path.write_text(json.dumps(content))


def checkpoint(folder, config=None, tensors=None, model=LLAMA):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", model | (scheme() if config is None else config))
    save_file(head_scales() if tensors is None else tensors, folder / "model.safetensors")
    return folder


def sharded_checkpoint(folder, shards):
    checkpoint(folder).joinpath("model.safetensors").unlink()
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    weight_map = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})
    return folder
