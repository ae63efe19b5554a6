"""Every function of another library that we replace. Each wrapper passes on the calls that are not about our cache."""

from . import (
    attention,
    attention_name,
    batching,
    bypass,
    forward,
    fp8_loading,
    generation,
    handover,
    latent_attention,
    loading,
    prefill,
    reusing,
    second_caches,
)
from .patch import Patch
from .patch import When as At

_MODEL, _GENERATION = "transformers:PreTrainedModel", "transformers:GenerationMixin"
_BATCHING = "transformers.generation.continuous_batching:ContinuousMixin"
_ATTENTION, _WHISPER = (
    "transformers:AttentionInterface",
    "transformers.models.whisper.generation_whisper:WhisperGenerationMixin",
)
_LATENT = "transformers.models.deepseek_v3.modeling_deepseek_v3:DeepseekV3Attention"
_PROXY = "compressed_tensors.modeling.kvcache:QuantizedKVCache"

# fmt: off
PATCHES = (
    # Loading a model.
    Patch(At.IMPORT, _MODEL, "_load_pretrained_model", "model state_dict checkpoint_files load_config", loading.watch),
    Patch(At.IMPORT, _MODEL, "get_correct_attn_implementation", "self requested_attention", attention_name.choose),
    Patch(At.IMPORT, "transformers.quantizers:HfQuantizer", "preprocess_model", "self model", fp8_loading.keep_codes),
    # A model's call.
    Patch(At.FIRST_CACHE, _MODEL, "__call__", "", forward.watch),
    Patch(At.FIRST_CACHE, _ATTENTION, "get_interface", "self attn_implementation default", attention.choose_route),
    # For code that takes SDPA from the registry by its name: remote models, and wrappers like compressed-tensors'.
    Patch(At.FIRST_CACHE, f"{_ATTENTION}._global_mapping", "sdpa", "module query key value", attention.guard),
    Patch(At.FIRST_CACHE, _PROXY, "forward", "self key_states value_states", bypass.skip_fake_quantization),
    Patch(At.LATENT, _LATENT, "expand_kv", "self kv_nope k_rot", latent_attention.defer_expansion),
    # `generate`.
    Patch(At.IMPORT, _GENERATION, "generate", "self", reusing.take_prompt_store),
    Patch(At.IMPORT, _GENERATION, "_prepare_generation_config", "self generation_config", generation.watch_our_calls),
    Patch(At.GENERATE, _GENERATION, "_prepare_cache_for_generation",
          "self generation_config model_kwargs generation_mode batch_size max_cache_length",
          generation.claim_our_calls),
    Patch(At.FIRST_CACHE, _GENERATION, "_prefill", "self input_ids generation_config model_kwargs",
          prefill.read_prompts),
    Patch(At.GENERATE, _GENERATION, "prepare_inputs_for_generation",
          "self input_ids * next_sequence_length is_first_iteration inputs_embeds", handover.keep_our_cache),
    Patch(At.GENERATE, _GENERATION, "_get_logits_processor", "self * model_kwargs", second_caches.quantize_guidance),
    Patch(At.GENERATE, _GENERATION, "_get_candidate_generator",
          "self * generation_config input_ids model_kwargs", second_caches.quantize_drafts),
    Patch(At.GENERATE, _WHISPER, "_postprocess_outputs", "self seek_outputs * is_shortform", handover.remember_source),
    Patch(At.GENERATE, _WHISPER, "_stack_split_outputs", "self seek_outputs", handover.return_source),
    # Continuous batching.
    Patch(At.IMPORT, _BATCHING, "init_continuous_batching", "self generation_config", batching.choose_manager),
    Patch(At.IMPORT, _BATCHING, "generate_batch", "self inputs generation_config", batching.check_batch),
)
# fmt: on

# The private names that we only use. They are looked up at import, so that a renamed one does not fail amid a call.
BORROWED = (
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedConfig._decode_special_floats",
    f"{_MODEL}._can_set_attn_implementation",
    f"{_MODEL}._supports_attention_backend",
    f"{_MODEL}._supports_sdpa",
    f"{_GENERATION}._prepare_position_ids_for_generation",
    f"{_GENERATION}._supports_default_dynamic_cache",
)
