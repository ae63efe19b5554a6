"""Talk to a model in the terminal. Each turn reads only what is new."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedModel, TextStreamer

from hf_quant_cache_flags.commands import SAMPLING

from ..integration.cache_request import resolve
from ..integration.long_prompts import showing_progress
from ..named_formats import cache_settings
from ..reuse import PromptStore
from .cache_arguments import budget_options
from .models import load_model, load_tokenizer_and_context_length
from .prompts import build_prompt, read_document
from .terminal import with_flags


def run(arguments: argparse.Namespace) -> None:
    document = None if arguments.context_file is None else read_document(arguments.context_file)
    settings, budget = cache_settings(arguments.dtype, arguments.cache_config), budget_options(arguments)
    store = PromptStore(arguments.prompt_memory, arguments.prompt_folder, arguments.prompt_disk)
    tokenizer, positions = load_tokenizer_and_context_length(arguments)
    if not tokenizer.chat_template:
        raise ValueError(f"{arguments.model} has no chat template. Use `hf-quant-cache generate`.")
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    build_prompt(tokenizer, "?", document, positions, messages)  # Refuses what cannot fit, before the weights come.
    model = load_model(arguments)
    options = _sampling(arguments) | {"cache_config": resolve(model, settings)[0].to_dict() | budget}
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)

    for question in _questions():
        try:
            tokens, _, content = build_prompt(tokenizer, question, document, positions, messages)
            room = min(arguments.max_new_tokens, positions - len(tokens) if positions else arguments.max_new_tokens)
            answer = _answer(model, tokenizer, tokens, store, options | {"max_new_tokens": room})
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\n{with_flags(str(error), arguments) or 'Stopped.'} That turn is forgotten.", file=sys.stderr)
            continue
        messages += [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]
        document = None


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in SAMPLING if (value := getattr(arguments, name)) is not None}
    if given.get("temperature") == 0:
        return {"do_sample": False} | {name: given[name] for name in given.keys() & {"repetition_penalty"}}
    return given | ({"do_sample": True} if given.keys() - {"repetition_penalty"} else {})


def _questions() -> Iterator[str]:
    """One for each line, until the input ends."""
    with suppress(EOFError):
        while True:
            print("\n> " if sys.stdin.isatty() else "", end="", file=sys.stderr, flush=True)
            if question := input().strip():
                yield question


def _answer(
    model: PreTrainedModel, tokenizer: Any, tokens: list[int], store: PromptStore, options: dict[str, Any]
) -> str:
    ids, before = torch.tensor([tokens], device=model.device), store.stats().reused_tokens
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with showing_progress():
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            streamer=streamer,
            prompt_store=store,
            use_cache=True,
            **options,
        )
    print(f"Reused {store.stats().reused_tokens - before:,} of {len(tokens):,} tokens", file=sys.stderr)
    return tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)
