"""`generate` through a store, checked against the same call without one."""

import torch

from ..families import VOCABULARY
from ..generation import OURS, TOLERANCE, cache_of, generate, logit_error, route_of, step_logits


def words(count, seed):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))


def padded(*texts, more=0):
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side="left")
    ids = torch.nn.functional.pad(ids, (more, 0))
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def ask(model, store, inputs, settings=OURS, tolerance=1.5 * TOLERANCE, steps=6, **options):
    """The tokens that were reused, and the sequences. `inputs` may be one text."""
    inputs, before = padded(inputs) if torch.is_tensor(inputs) else inputs, store.stats().reused_tokens
    options |= {"steps": steps, "suppress_tokens": [0]}
    output = generate(model, inputs, settings, prompt_store=store, **options)
    answers = output.sequences[:, -steps:]

    def same_tokens(ids, scores):
        step = ids.shape[1] - output.sequences.shape[1] + steps
        return scores.new_full(scores.shape, -torch.inf).scatter(1, answers[:, step, None], 0)

    is_searched = "num_beams" in options or "prompt_lookup_num_tokens" in options
    plain = generate(model, inputs, settings, **options, logits_processor=[] if is_searched else [same_tokens])
    compared = slice(1 if is_searched else None)
    error = logit_error(step_logits(output)[:, compared], step_logits(plain)[:, compared])
    assert error <= tolerance, error
    assert route_of(cache_of(output)) == route_of(cache_of(plain))
    return store.stats().reused_tokens - before, output.sequences
