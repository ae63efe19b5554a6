"""Run windows of tokens through a model and a cache of the caller's choice."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel

from .._compat import cache_argument_of
from ..integration import cutting, long_prompts
from ..integration.virtual_tokens import learns_prompts, read_virtual_tokens


@contextmanager
def measuring(model: PreTrainedModel) -> Iterator[None]:
    """No gradients, no dropout and no fake-quantized attention, until the block ends.

    A checkpoint with a KV scheme loads with a hook that rounds K and V before any cache sees them.
    """
    if getattr(model, "main_input_name", None) != "input_ids" or not model.can_generate():
        raise ValueError(
            f"{type(model).__name__} does not generate text from text. Load a language model with its head."
        )
    with ExitStack() as restore, torch.no_grad():
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
            module.training = False
        for module in fake_quantizing_attention(model):
            restore.callback(setattr, module, "quantization_enabled", getattr(module, "quantization_enabled", True))
            module.quantization_enabled = False
        yield


def fake_quantizing_attention(model: PreTrainedModel) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "kv_cache") and hasattr(each, "quantization_scheme")]


class Feed:
    """Windows of one length, as `tokens` `[batch, length]` for the decoder.

    However they are cut into steps, those compute what one pass over `whole` tokens does: by default, over all.
    An encoder-decoder model reads the first half with its encoder, and continues with the second.
    """

    def __init__(self, model: PreTrainedModel, windows: Tensor, whole: int | None = None) -> None:
        if windows.max() >= model.get_input_embeddings().weight.shape[0]:
            raise ValueError(f"Token {int(windows.max())} is not in the model's vocabulary. Use its own tokenizer.")
        self._learner = model if learns_prompts(model) else None
        if self._learner is not None and model.config.is_encoder_decoder:
            raise ValueError("An encoder-decoder model with PEFT's virtual tokens cannot be read in steps.")
        self._model = model = model if self._learner is None else model.get_base_model()
        self._virtual = 0 if self._learner is None else self._learner.active_peft_config.num_virtual_tokens
        self.tokens = windows.to(model.device)
        self._inputs: dict[str, Any] = {"use_cache": True}
        if model.config.is_encoder_decoder:
            source, target = self.tokens.tensor_split(2, dim=1)
            self.tokens = torch.nn.functional.pad(target, (1, 0), value=model.generation_config.decoder_start_token_id)
            self._inputs["encoder_outputs"] = model.get_encoder()(input_ids=source)
        self._whole = self._virtual + (whole or self.tokens.shape[1])

    def complete(self, cache: Cache, cross_attention: Cache | None = None) -> Cache:
        """The cache to pass to `logits`, given the one for self-attention."""
        if not self._model.config.is_encoder_decoder:
            return cache
        return EncoderDecoderCache(cache, DynamicCache() if cross_attention is None else cross_attention)

    def logits(self, cache: Cache, positions: slice, last_only: bool = False, offset: int = 0) -> Tensor:
        """`[batch, positions, vocabulary]`. The cache must hold the tokens before `positions`.

        `offset` moves the window along a rotary embedding. Models without one ignore it.
        """
        model, start = self._model, positions.start or 0
        stop = positions.indices(self.tokens.shape[1])[1]
        if last_only and long_prompts.cuts_unasked(model.device, stop - start) and long_prompts.may_be_cut(model, {}):
            for at in range(start, stop, long_prompts.STEP_TOKENS):
                logits = self.logits(cache, slice(at, min(at + long_prompts.STEP_TOKENS, stop)), last_only, offset)
            return logits
        if start and (reason := cutting.why_not_cut(model)):
            raise ValueError(f"{reason} So it cannot be measured through a cache.")
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        inputs = self._inputs | {name: self.tokens[:, positions], cache_argument_of(model): cache}
        parameters = inspect.signature(model.forward).parameters
        is_rotary = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) is not None
        if offset and is_rotary and "position_ids" in parameters:
            places = torch.arange(self.tokens.shape[1], device=model.device)[None, positions]
            inputs["position_ids"] = places + offset + self._virtual
        if last_only and "logits_to_keep" in parameters:
            inputs["logits_to_keep"] = 1
        with cutting.as_one_pass(model, self._whole + offset):
            if self._learner is not None and not start:
                read_virtual_tokens(self._learner, cache, len(self.tokens))
            if model.config.is_encoder_decoder:
                return model(**inputs).logits
            return cutting.take_step(model, model, inputs, start + self._virtual).logits
