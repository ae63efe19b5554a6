"""Copies of names that live beside torch. A test holds each equal to its original."""

DYNAMIC_TYPES = ("int8", "fp8", "fp8_e5m2", "int4", "int3", "int2")
DYNAMIC_FORMATS = (*DYNAMIC_TYPES, "int8/int4")
STRATEGIES = ("attn_head", "tensor", "balanced")
METHODS = ("minmax", "mse")
SCALINGS = ("ptpc", "tensor")
PEERS = ("per-token-int8", "min-max-int8", "min-max-int4", "rotated-q8_0", "rotated-q4_0")
RANDOM_MODELS = ("random-llama-3.1-8b", "random-llama-2b", "random-attention", "random-latent", "random-toy")
CONTENDERS = (
    *(f"{name}{kind}" for kind in ("", "-fixed", "-compiled") for name in DYNAMIC_FORMATS),
    *("int8-unfused", "dynamic", "dynamic-no-cudnn", "static", "static-compiled"),
    *("transformers-fp8", "hqq", "quanto"),
)
NO_WINDOW = 2**29
