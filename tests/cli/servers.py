"""Running `hf-quant-cache serve` in a thread, on a free loopback port, with the real client."""

import asyncio
import gc
import os
import secrets
import socket
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from tqdm.std import TqdmDefaultWriteLock
from transformers import ContinuousBatchingManager

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache import PromptStore
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.cli import main
from hf_quant_cache.ops.backends import kernels

from ..calibration.subjects import some_texts, tiny_model, tiny_tokenizer
from ..processes import warm_context

KEYS, NAME = ("sk-first-key", "sk-second-key"), "the/tiny-one"
TEXTS = some_texts(100, 90, 120)
TEXT = TEXTS[0]
CONTEXT = 2**17
MODEL, TOKENIZER = tiny_model(), tiny_tokenizer()
MODEL.generation_config.eos_token_id = None

_calls = Counter()  # In the model's process: what the C kernels were asked.
_levels = []


def saved(folder, context=CONTEXT, **generation):
    model = tiny_model()
    model.config.max_position_embeddings = context
    vars(model.generation_config).update({"eos_token_id": None} | generation, _from_model_config=False)
    model.save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    return folder / "model"


def output_after(text, config="int4", **settings):
    inputs = TOKENIZER.apply_chat_template([{"role": "user", "content": text}], return_tensors="pt")
    cache = {"cache_config": Config.dynamic(config) if isinstance(config, str) else config} if config else {}
    return MODEL.generate(**inputs, max_new_tokens=8, **cache, **settings)


def generated(*args, **settings):
    return TOKENIZER.decode(output_after(*args, **settings)[0, -8:], skip_special_tokens=True)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, client, engine, name, log):
        self.client, self._engine, self.name, self._log = client, engine, name, log

    def metrics(self):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.client.get(self.url("/metrics"), cast_to=str))
        return {each.name.removeprefix("hf_quant_cache_"): each.samples[0].value for each in families}

    def url(self, path):
        return str(self.client.base_url.join(path))

    def in_model(self, function):
        """Calls `function(model, processor)` in the model's process."""
        return asyncio.run_coroutine_threadsafe(self._engine.submit(function), self._engine._loop).result()

    def log(self):
        return self._log.read_text()

    def chat(self, text, stream=False, **fields):
        """The answer, why it ended, and its tokens. Nothing is reused, since that may change it."""
        return _first(self.ask(text, stream, **fields))

    def complete(self, text, stream=False, **fields):
        return _first(self.ask(None, stream, prompt=text, **fields))

    def ask(self, text, stream=False, salt=None, key=None, **fields):
        """A reply as if it had come whole, with each choice's `text`, `finish_reason` and chunks of `logprobs`."""
        client = self.client if key is None else self.client.with_options(api_key=key)
        is_chat = "prompt" not in fields
        messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
        fields = {"model": self.name, "max_tokens": 8} | ({"messages": messages} if is_chat else {}) | fields
        fields["extra_body"] = {"cache_salt": salt or secrets.token_hex()} | fields.get("extra_body", {})
        create = (client.chat.completions if is_chat else client.completions).create
        if stream:
            *chunks, last = create(**fields, stream=True, stream_options={"include_usage": True})
        else:
            chunks = [last := create(**fields)]
        choices = defaultdict(lambda: SimpleNamespace(text="", finish_reason=None, logprobs=[]))
        for part in (part for chunk in chunks for part in chunk.choices):
            choice = choices[part.index]
            assert choice.finish_reason is None
            choice.text += ((part.delta if stream else part.message).content or "") if is_chat else part.text
            choice.finish_reason = part.finish_reason
            choice.logprobs += filter(None, [part.logprobs])
        assert last.model == self.name
        cached = last.usage.prompt_tokens_details.cached_tokens
        return SimpleNamespace(
            choices=[choices[index] for index in range(len(choices))], usage=last.usage, cached=cached
        )


def _first(reply):
    return reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens


def start_quickly(patch, log):
    """The model's process is then a fork of a warm one, and logs to that file."""
    from transformers.cli.serving import model_manager

    context = warm_context()
    patch.setattr(model_manager, "multiprocessing", SimpleNamespace(get_context=lambda _: context))
    patch.setattr(model_manager, "run_until_parent_exits", partial(_run_watched, log))
    patch.setattr("hf_quant_cache.cli.server.freeze_garbage_collector", gc.freeze)  # Without a full collection.


@contextmanager
def serving(folder, *flags, log=None):
    import openai
    import uvicorn
    from transformers.cli.serving import model_manager

    port, codes, log = free_port(), [], log or folder.parent / "model.log"
    command = ["serve", str(folder), "--device", "cpu", "--port", str(port), *map(str, flags)]
    thread = threading.Thread(target=lambda: codes.append(main(command)), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        start_quickly(patch, log)
        patch.setattr("hf_quant_cache.cli.plain_output", nullcontext)  # It would outlive pytest's own streams.
        servers, engines = _watch(patch, uvicorn.Server), _watch(patch, model_manager.EngineClient)
        thread.start()
        wait_for(lambda: codes or (servers and servers[0].started))
    try:
        assert not codes and servers[0].servers[0].sockets[0].getsockname() == ("127.0.0.1", port)
        direct = openai.DefaultHttpxClient(trust_env=False)  # Never through a proxy.
        options = {"api_key": KEYS[0], "http_client": direct, "max_retries": 0, "timeout": 120}
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", **options) as client:
            yield Server(client, engines[0], NAME if NAME in flags else str(folder), log)
    finally:
        for server in servers:
            server.should_exit = True
        thread.join(60)
    assert codes == [0]


def kernel_calls(model, processor):
    """Since the last time that it was asked."""
    calls = _calls["attend"], _calls["read"]
    _calls.clear()
    return calls


def has_a_progress_semaphore(model, processor):
    return hasattr(TqdmDefaultWriteLock, "mp_lock")


def pages(model, processor):
    [manager] = _instances(ContinuousBatchingManager)
    tables = manager.batch_processor.cache.cache_allocators["full_attention"].block_table
    return sum(map(len, list(tables.values())))


def memory_peak(model, processor):
    """Of the cache and the store together, after any call of the model since this was first asked."""
    if not _levels:
        managers, store = _instances(ContinuousBatchingManager), _instances(PromptStore)[0]

        def note(_, args, kwargs, output):
            cache = managers[0] if managers else kwargs[CACHE_ARGUMENT]
            _levels.append(cache.stats().allocated_bytes + store.stats().memory_bytes)

        model.register_forward_hook(note, with_kwargs=True)
        _levels.append(0)
    return max(_levels)


def _instances(kind):
    gc.unfreeze()  # The server hides its long-lived objects from the collector.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _watch(patch, owner):
    instances, init = [], owner.__init__
    patch.setattr(owner, "__init__", lambda self, *a, **k: init(self, *a, **k) or instances.append(self))
    return instances


def _run_watched(log, *arguments):
    from transformers.cli.serving.utils import run_until_parent_exits

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    for name in ("attend", "read"):
        kernel = getattr(kernels("cpu"), name)
        setattr(kernels("cpu"), name, lambda *given, name=name, kernel=kernel: _calls.update([name]) or kernel(*given))
    gc.freeze()
    run_until_parent_exits(*arguments)
