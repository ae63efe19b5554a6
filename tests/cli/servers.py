"""Running `hf-quant-cache serve` in a thread, on a free loopback port, with the real client."""

import asyncio
import gc
import os
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
from tqdm.std import TqdmDefaultWriteLock
from transformers import ContinuousBatchingManager

from hf_quant_cache.cli import main
from hf_quant_cache.ops.backends import kernels

from ..processes import warm_context

_calls = Counter()  # In the model's process: what the C kernels were asked.


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, client, engine, folder, log):
        self.client, self._engine, self.name, self._log = client, engine, str(folder), log

    def in_model(self, function):
        """Calls `function(model, processor)` in the model's process."""
        return asyncio.run_coroutine_threadsafe(self._engine.submit(function), self._engine._loop).result()

    def log(self):
        return self._log.read_text()

    def chat(self, text, stream=False, **fields):
        """The answer, why it ended, and its tokens."""
        fields = {"model": self.name, "messages": [{"role": "user", "content": text}], "max_tokens": 8} | fields
        return self._read(self.client.chat.completions, fields, stream)

    def complete(self, text, stream=False, **fields):
        return self._read(
            self.client.completions, {"model": self.name, "prompt": text, "max_tokens": 8} | fields, stream
        )

    @staticmethod
    def _read(endpoint, fields, stream):
        def text_of(choice):
            return choice.text if "prompt" in fields else (choice.delta if stream else choice.message).content or ""

        if stream:
            *chunks, last = endpoint.create(**fields, stream=True, stream_options={"include_usage": True})
        else:
            chunks = [last := endpoint.create(**fields)]
        text = "".join(text_of(chunk.choices[0]) for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


@contextmanager
def serving(folder, *flags):
    import openai
    import uvicorn
    from transformers.cli.serving import model_manager

    context, log = warm_context(), folder.parent / "model.log"
    port, codes = free_port(), []
    command = ["serve", str(folder), "--device", "cpu", "--port", str(port), *map(str, flags)]
    thread = threading.Thread(target=lambda: codes.append(main(command)), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_manager, "multiprocessing", SimpleNamespace(get_context=lambda _: context))
        patch.setattr(model_manager, "run_until_parent_exits", partial(_run_watched, log))
        patch.setattr("hf_quant_cache.cli.plain_output", nullcontext)  # It would outlive pytest's own streams.
        servers, engines = _watch(patch, uvicorn.Server), _watch(patch, model_manager.EngineClient)
        thread.start()
        wait_for(lambda: codes or (servers and servers[0].started))
    try:
        assert not codes and servers[0].servers[0].sockets[0].getsockname() == ("127.0.0.1", port)
        direct = openai.DefaultHttpxClient(trust_env=False)  # Never through a proxy.
        options = {"api_key": "none", "http_client": direct, "max_retries": 0, "timeout": 120}
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", **options) as client:
            yield Server(client, engines[0], folder, log)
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
    gc.unfreeze()  # The server hides its long-lived objects from the collector.
    [manager] = [each for each in gc.get_objects() if issubclass(type(each), ContinuousBatchingManager)]
    tables = manager.batch_processor.cache.cache_allocators["full_attention"].block_table
    return {"held": sum(map(len, list(tables.values()))), "stats": manager.stats(), "dtype": manager.cache_config.dtype}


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
