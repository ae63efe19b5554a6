"""A chat through OpenAI's client: how long each turn waits for its first token, in our server and in transformers'."""

import random
import secrets
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

OURS = ("-m", "hf_quant_cache", "serve")
STOCK = ("-c", "from transformers.cli.transformers import app; app()", "serve")  # Without its check for updates.
QUESTION_TOKENS, ANSWER_TOKENS = 16, 32
_BLOCK_TOKENS = 256
_KEY = secrets.token_hex()


class Chat(NamedTuple):
    history: int  # Tokens of the first message.
    turns: int


class _Turn(NamedTuple):
    milliseconds: float
    cached_tokens: int | None


def time_chat(model: str, dtype: str, model_dtype: str, device: torch.device, chat: Chat) -> Iterator[dict[str, Any]]:
    """A row for each server. Ours is then started again, for one more turn that only its folder can serve."""
    if chat.turns < 2:
        raise ValueError("--chat needs at least 2 turns.")
    texts = _texts(model, [QUESTION_TOKENS, chat.history, *[QUESTION_TOKENS] * chat.turns])
    # Else transformers' pages would take most of the memory. Doubled for the template and the scheduler's margin.
    blocks = 2 * (chat.history + chat.turns * (QUESTION_TOKENS + ANSWER_TOKENS)) // _BLOCK_TOKENS + 2
    for is_batching in (False, True):
        flags = [model, f"--device={device}", *["--continuous-batching"] * is_batching]
        row = chat._asdict() | {"batching": "yes" if is_batching else "no"}
        sized = [f"--cb-block-size={_BLOCK_TOKENS}", f"--cb-num-blocks={blocks}"] * is_batching
        turns = _talk([*STOCK, *flags, f"--dtype={model_dtype}", *sized], model, texts[:-1], [])
        yield row | {"server": "transformers"} | _summary(turns, None)
        with TemporaryDirectory() as folder:
            flags += [f"--dtype={dtype}", f"--model-dtype={model_dtype}", f"--prompt-folder={folder}"]
            command, messages = [*OURS, *flags, f"--api-key={_KEY}"], list[dict[str, str]]()
            turns = _talk(command, model, texts[:-1], messages)
            [restarted] = _talk(command, model, [texts[0], texts[-1]], messages)
        yield row | {"server": dtype} | _summary(turns, restarted)


def _summary(turns: list[_Turn], restarted: _Turn | None) -> dict[str, Any]:
    first, later = turns[0].milliseconds, statistics.median(turn.milliseconds for turn in turns[1:])
    return {
        "first_ms": first,
        "later_ms": later,
        "later_over_first": later / first,
        "restarted_over_first": restarted and restarted.milliseconds / first,
        "cached_tokens": (restarted or turns[-1]).cached_tokens,
    }


def _texts(model: str, lengths: Sequence[int]) -> list[str]:
    """Random words, of about so many tokens."""
    tokenizer, chance = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [word for token in range(len(tokenizer)) if (word := tokenizer.decode(token).strip()).isalnum()]
    texts = (" ".join(chance.choices(words, k=length)) for length in lengths)
    ids = (tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts)
    return [tokenizer.decode(each[:length]) for each, length in zip(ids, lengths, strict=True)]


def _talk(command: list[str], model: str, texts: Sequence[str], messages: list[dict[str, str]]) -> list[_Turn]:
    """Goes on with the `messages`. The first text is a chat of its own, which warms the server up."""
    import openai

    try:
        with running(command) as port, openai.DefaultHttpxClient(trust_env=False) as without_a_proxy:
            address = f"http://127.0.0.1:{port}/v1"
            client = openai.OpenAI(base_url=address, api_key=_KEY, http_client=without_a_proxy, max_retries=0)
            _ask(client, model, [], texts[0])
            return [_ask(client, model, messages, text) for text in texts[1:]]
    except openai.OpenAIError as error:
        raise ValueError(f"A turn of the chat failed: {error}") from error


def _ask(client: Any, model: str, messages: list[dict[str, str]], text: str) -> _Turn:
    messages.append({"role": "user", "content": text})
    fields = {"max_tokens": ANSWER_TOKENS, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    answer, waited, start = "", 0.0, time.perf_counter()
    for chunk in client.chat.completions.create(model=model, messages=messages, **fields):
        if not answer:
            waited = time.perf_counter() - start
        answer += "".join(choice.delta.content or "" for choice in chunk.choices)
    messages.append({"role": "assistant", "content": answer})
    details = chunk.usage and chunk.usage.prompt_tokens_details
    return _Turn(1000 * waited, details and details.cached_tokens)


@contextmanager
def running(command: Sequence[str]) -> Iterator[int]:
    """Python with these arguments, as a server on the loopback port that this gives."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        words = [sys.executable, *command, "--host=127.0.0.1", f"--port={port}"]
        with subprocess.Popen(words, stdout=output, stderr=output) as process:
            try:
                while b"Uvicorn running" not in log.read_bytes():
                    if process.poll() is not None:
                        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                        raise ValueError(f"A server did not start: {last_line}")
                    time.sleep(0.1)
                yield port
            finally:
                process.terminate()
