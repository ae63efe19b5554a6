"""Whether a model's prompt may be cut into steps, and how, so that the steps compute what one pass does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig, PreTrainedModel

from .._compat import UNCUTTABLE_IN_THIS_RELEASE

# No class or config tells these from the others. A test tries every architecture.
_ONE_PASS_ONLY = (
    frozenset({"cpmant", "moshi", "openai-gpt", "paligemma", "prophetnet", "xlm"}) | UNCUTTABLE_IN_THIS_RELEASE
)
# A step of several tokens restarts their recurrence.
_ONE_TOKEN_STEPS = frozenset({"falcon_mamba", "jamba", "mamba", "recurrent_gemma", "zamba"})
_COUNT_PADDING = frozenset({"kosmos-2", "kosmos-2.5"})  # For their positions, in all steps but the first.
_COUNT_FROM_ZERO = frozenset({"bamba", "recurrent_gemma"})  # Unless they are given positions.

_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")

_whole_length: ContextVar[int] = ContextVar("hf_quant_cache_whole_length", default=0)


def why_not_cut(model: PreTrainedModel, inputs: Mapping[str, Any] | None = None) -> str | None:
    """None if a prompt, with these other `inputs`, may be cut anywhere: through `take_step`, inside `as_one_pass`."""
    config, name = model.config.get_text_config(decoder=True), type(model).__name__
    looks_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    is_causal = getattr(config, "is_causal", True) is not False and not looks_ahead
    mask = (inputs or {}).get("attention_mask") if model.config.model_type in _COUNT_PADDING else None
    if (
        {model.config.model_type, config.model_type} & _ONE_PASS_ONLY
        or not is_causal
        or not (mask is None or mask.all())
    ):
        return f"{name} computes something else when its prompt comes in several steps."
    marks = [value for key, value in (inputs or {}).items() if key.endswith("token_type_ids") and value is not None]
    if hasattr(model, "create_masks_for_generate") and any(mark.any() for mark in marks):
        return f"{name} lets the tokens of an image or a prefix see later ones, so they must come in one step."
    return None


def takes_one_token_at_a_time(model: PreTrainedModel) -> bool:
    """After its first step."""
    return model.config.model_type in _ONE_TOKEN_STEPS


def take_step(model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any], past: int | Tensor) -> Any:
    """`call(**inputs)` after `past` cached tokens, in the way that this model needs."""
    name = "input_ids" if inputs.get("input_ids") is not None else "inputs_embeds"
    tokens = inputs[name].shape[1]
    if model.config.model_type in _COUNT_FROM_ZERO and inputs.get("position_ids") is None:
        inputs = inputs | {"position_ids": past + torch.arange(tokens, device=inputs[name].device)[None]}
    if tokens == 1 or not takes_one_token_at_a_time(model) or (isinstance(past, int) and not past):
        return call(**inputs)
    if inputs.get("labels") is not None or inputs.get("output_attentions"):
        raise ValueError(
            f"{type(model).__name__} restarts its recurrence in a step of several tokens, so after the prompt they are "
            "taken one by one. That gives no loss and no attention weights: leave out `labels` and `output_attentions`."
        )
    kept = inputs.get("logits_to_keep", 0)
    steps = [call(**_one_token(inputs, index, tokens)) for index in range(tokens)]
    outputs = tree_map(lambda *parts: torch.cat(parts, 1) if isinstance(parts[0], Tensor) else parts[0], *steps)
    if hasattr(outputs, "logits"):
        outputs.logits = outputs.logits[:, slice(-kept, None) if isinstance(kept, int) else kept]
    return outputs


def needs_care(model: PreTrainedModel) -> bool:
    """Whether `take_step` does more than call the model."""
    return model.config.model_type in _COUNT_FROM_ZERO or takes_one_token_at_a_time(model)


def frequencies_for(model: PreTrainedModel, length: int) -> int:
    """LongRoPE and dynamic NTK choose by the length of the call. Calls that choose alike get the same number."""
    if (limit := _frequency_limit(model.config)) is None:
        return 0
    longest, keeps_changing = limit
    length = max(length, _whole_length.get())
    return 0 if length <= longest else length if keeps_changing else 1


def frequencies_keep_changing(model: PreTrainedModel) -> bool:
    """Dynamic NTK has others for each length, and is meant to decode on keys from the earlier ones."""
    return (_frequency_limit(model.config) or (0, False))[1]


def has_frequencies_by_length(model: PreTrainedModel) -> bool:
    return _frequency_limit(model.config) is not None


@contextmanager
def as_one_pass(model: PreTrainedModel, length: int) -> Iterator[None]:
    """Inside, every step gets the rotary frequencies of one pass over `length` positions."""
    with ExitStack() as restore:
        if frequencies_for(model, length):
            restore.callback(_whole_length.reset, _whole_length.set(max(length, _whole_length.get())))
            for module in model.get_decoder().modules():
                if hasattr(module, "rope_type") and _add_last_position not in module._forward_pre_hooks.values():
                    # They stay, since another thread may need them, and do nothing outside this block.
                    module.register_forward_pre_hook(_add_last_position, with_kwargs=True)
                    module.register_forward_hook(_drop_last_position)
        yield


def _add_last_position(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling() or not (length := _whole_length.get()):
        return None
    positions = nn.functional.pad(kwargs["position_ids"] if len(args) < 2 else args[1], (0, 1), value=length - 1)
    return (args, kwargs | {"position_ids": positions}) if len(args) < 2 else ((args[0], positions, *args[2:]), kwargs)


def _drop_last_position(module: nn.Module, args: Any, angles: Any) -> Any:
    if torch.compiler.is_compiling() or not _whole_length.get():
        return None
    return tree_map(lambda table: table[..., :-1, :], angles)


def _frequency_limit(model_config: PreTrainedConfig) -> tuple[int, bool] | None:
    """The longest call that gets the usual frequencies, and whether longer ones differ among themselves."""
    config = getattr(model_config, "text_config", None) or model_config
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):  # One for the model, or one for each kind of layer.
        kind = each.get("rope_type", "") if isinstance(each, dict) else ""
        if kind == "longrope":
            return each["original_max_position_embeddings"], False
        if "dynamic" in kind and not each.get("alpha"):  # Hunyuan's has fixed frequencies.
            return config.max_position_embeddings, True
    return None


def _one_token(inputs: dict[str, Any], index: int, tokens: int) -> dict[str, Any]:
    step = {name: inputs[name][:, index : index + 1] for name in _BY_TOKEN if inputs.get(name) is not None}
    if (mask := inputs.get("attention_mask")) is not None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            raise ValueError("This model takes its tokens one by one after the prompt, and so needs a 2-D mask.")
        step["attention_mask"] = mask[:, : mask.shape[1] - tokens + index + 1]
    return {name: value for name, value in inputs.items() if name != "logits_to_keep"} | step
