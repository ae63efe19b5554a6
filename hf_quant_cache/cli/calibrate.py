"""Fit static KV scales to a model and write a checkpoint that has them, or balance a dynamic format."""

import argparse
import shlex
import sys
from itertools import tee
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hf_quant_cache_flags.commands import CALIBRATED_TOKENS

from ..calibration.balancing import divergences, listed, pack_windows
from ..calibration.calibrate import calibrate, code_type_for
from ..calibration.sampling import sampled_windows
from ..checkpoint import CheckpointFiles, read_scheme
from ..checkpoint.export import Export, check_exportable
from ..checkpoint.origin import holds_weights_of, source_files
from ..checkpoint.vllm import vllm_caveat
from ..checkpoint.writing import check_destination, write_checkpoint
from ..config import CompressedTensorsQuantizedCacheConfig as Config
from ..integration.cutting import why_not_cut
from ..texts import measuring, read_texts, token_windows, window_length
from .models import load_model_and_tokenizer
from .text_arguments import texts_from


def run(arguments: argparse.Namespace) -> None:
    arguments.output = arguments.output.expanduser()
    # Refuse what can be refused before the slow part.
    code_type_for(arguments.strategy, arguments.dtype)
    is_balanced = arguments.strategy == "balanced"
    arguments.scales_only |= is_balanced
    source = CheckpointFiles(arguments.model, revision=arguments.revision)
    check_destination(arguments.output, arguments.overwrite, None if arguments.scales_only else source)
    if not arguments.scales_only:
        check_exportable(arguments.dtype)
        Export(source)
    texts, again = (None, None) if (given := texts_from(arguments)) is None else tee(given)
    model, tokenizer = load_model_and_tokenizer(arguments)
    if arguments.scales_only:
        _check_not_beside_other_weights(model, arguments.output)

    config = calibrate(
        model,
        tokenizer,
        texts,
        arguments.dtype,
        arguments.strategy,
        symmetric=not arguments.zero_points,
        method=arguments.method,
        max_length=arguments.max_length,
        max_tokens=arguments.max_tokens or (None if texts is None or is_balanced else CALIBRATED_TOKENS),
    )
    if arguments.scales_only:
        config.save_pretrained(arguments.output, overwrite=arguments.overwrite)
    elif (loaded := source_files(model)) is not None:  # Not by name: a branch may have moved meanwhile.
        write_checkpoint(config.to_dict(), loaded, arguments.output, arguments.overwrite)
    else:
        raise ValueError(f"The weights in {arguments.model} changed while they were calibrated. Calibrate again.")
    what = "settings" if is_balanced else "scales" if arguments.scales_only else "scales and the model's weights"
    print(f"Wrote {arguments.dtype} {what} to {arguments.output}")
    if caveat := vllm_caveat(read_scheme(CheckpointFiles(arguments.output)).declaration):
        print(caveat, file=sys.stderr)
    if not is_balanced:  # Balancing has said it.
        print(_divergences(model, tokenizer, again, config, arguments.max_length))
    inputs = [arguments.model, "--cache-config", arguments.output] if arguments.scales_only else [arguments.output]
    print(f"Next: {shlex.join(['hf-quant-cache', 'generate', *map(str, inputs), 'Your question'])}")


def _divergences(model: PreTrainedModel, tokenizer: Any, texts: Any, config: Config, max_length: int) -> str:
    """Static scales are for other engines. Here, none at all are usually better, which the user should see."""
    configs = {f"calibrated {config.dtype}": config}
    configs |= {f"uncalibrated {name}": Config.dynamic(name) for name in (config.dtype, "int8")}
    with measuring(model):
        length = window_length(model, max_length)
        windows = (
            sampled_windows(model, tokenizer, length, length, progress=False)
            if texts is None
            else token_windows(read_texts(texts), tokenizer, length, 2 * length)
        )
        packed = pack_windows(windows, length)
        if reason := why_not_cut(model) or ("" if packed else "The windows are too short."):
            return f"KL was not measured. {reason}"
        kl, tokens = divergences(model, packed, configs, length, progress=False)
    return f"Median KL on {tokens:,} tokens, where less is better: {listed(kl)}."


def _check_not_beside_other_weights(model: PreTrainedModel, folder: Path) -> None:
    """Scales that lie beside a model are taken for its own."""
    if any(folder.glob("model*.safetensors")) and not holds_weights_of(model, CheckpointFiles(folder)):
        raise ValueError(f"{folder} holds another model, which would get these scales. Choose another folder.")
