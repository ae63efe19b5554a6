"""`hf-quant-cache serve`, with the real client, on a free loopback port."""

import asyncio
import gc
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from transformers import ContinuousBatchingManager

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cli import main

from ..calibration.subjects import some_texts, tiny_model, tiny_tokenizer
from ..serving.serve import needs_batching
from .running import error_of

openai, uvicorn = pytest.importorskip("openai"), pytest.importorskip("uvicorn")
pytestmark = needs_batching

COARSE = Config("int8", [[1.5]] * 2, [[0.7]] * 2)  # So that an answer shows whether the cache was ours.
CHATS = [[{"role": "user", "content": text}] for text in some_texts(100, 90, 120)]


@pytest.fixture
def model(tmp_path):
    model = tiny_model()
    model.config.max_position_embeddings, model.generation_config.eos_token_id = 2**17, None
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    model.name_or_path = str(tmp_path / "model")
    return model


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def watch(monkeypatch, owner):
    instances, init = [], owner.__init__
    monkeypatch.setattr(owner, "__init__", lambda self, *a, **k: init(self, *a, **k) or instances.append(self))
    return instances


@contextmanager
def serving(monkeypatch, model, *flags):
    """Yields a client, and a way to call a function in the model's process."""
    from transformers.cli.serving.model_manager import EngineClient

    servers, engines, codes = watch(monkeypatch, uvicorn.Server), watch(monkeypatch, EngineClient), []
    port = free_port()
    command = ["serve", model.name_or_path, "--device", "cpu", "--port", str(port), *map(str, flags)]
    thread = threading.Thread(target=lambda: codes.append(main(command)), daemon=True)
    thread.start()
    try:
        wait_for(lambda: codes or (servers and servers[0].started))
        assert not codes and servers[0].servers[0].sockets[0].getsockname() == ("127.0.0.1", port)
        direct = openai.DefaultHttpxClient(trust_env=False)  # Never through a proxy.
        with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct) as client:
            engine = engines[0]
            yield (
                client,
                lambda function: asyncio.run_coroutine_threadsafe(engine.submit(function), engine._loop).result(),
            )
    finally:
        for server in servers:
            server.should_exit = True
        thread.join(60)
    assert codes == [0]


def answer(client, model, chat, stream=False):
    reply = client.chat.completions.create(model=model.name_or_path, messages=chat, max_tokens=8, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
    return reply.choices[0].message.content


def generated(model, chat, config=None):
    inputs = tiny_tokenizer().apply_chat_template(chat, return_tensors="pt")
    cache = {"cache_implementation": "quantized", "cache_config": config} if config else {}
    tokens = model.generate(**inputs, max_new_tokens=8, **cache)[0, -8:]
    return tiny_tokenizer().decode(tokens, skip_special_tokens=True)


def pages(model, processor):
    gc.unfreeze()  # The server hides its long-lived objects from the collector.
    [manager] = [each for each in gc.get_objects() if issubclass(type(each), ContinuousBatchingManager)]
    tables = manager.batch_processor.cache.cache_allocators["full_attention"].block_table
    return {"held": sum(map(len, list(tables.values()))), "stats": manager.stats(), "dtype": manager.cache_config.dtype}


@pytest.mark.slow
def test_requests_are_answered_from_the_cache_also_when_compiling_asks_for_another(model, tmp_path, monkeypatch, capfd):
    COARSE.save_pretrained(tmp_path / "scales")
    expected = [generated(model, chat, COARSE) for chat in CHATS]
    assert expected != [generated(model, chat) for chat in CHATS]
    flags = "--cache-config", tmp_path / "scales", "--compile", "--max-model-len", 256
    with serving(monkeypatch, model, *flags) as (client, _), ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda chat: answer(client, model, chat), CHATS)) == expected
        assert answer(client, model, CHATS[0], stream=True) == expected[0]
    assert capfd.readouterr().err.count("KV cache: static int8; kernel: cpu, fused\n") == 1


@pytest.mark.slow
def test_continuous_batching_serves_several_clients_and_frees_the_pages_of_one_that_leaves(model, monkeypatch, capfd):
    expected = [generated(model, chat, Config.dynamic("int4")) for chat in CHATS]
    flags = "--dtype", "int4", "--continuous-batching", "--cb-num-blocks", 600, "--cb-max-batch-tokens", 512
    with serving(monkeypatch, model, *flags) as (client, in_model), ThreadPoolExecutor() as pool:
        endless = {"model": model.name_or_path, "messages": CHATS[0], "max_tokens": 130_000, "stream": True}
        with client.chat.completions.create(**endless) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
            assert list(pool.map(lambda chat: answer(client, model, chat, stream=True), CHATS)) == expected
            assert in_model(pages)["held"] > 0
        wait_for(lambda: in_model(pages)["held"] == 0)
        state = in_model(pages)
        assert state["dtype"] == "int4" and 0 < state["stats"].fused_calls < 2 * 100_000
        assert answer(client, model, CHATS[1]) == expected[1]
    assert capfd.readouterr().err.count("KV cache: dynamic int4; kernel: cpu, fused") == 1


@pytest.mark.slow
def test_a_model_that_is_refused_in_its_own_process_ends_in_one_line(tmp_path, capfd, monkeypatch):
    tiny_model("youtu").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    flags = "--continuous-batching", "--cb-num-blocks", "16", "--device", "cpu", "--port", str(free_port())
    assert main(["serve", str(tmp_path), *flags]) == 1
    log = capfd.readouterr().err
    assert "Traceback" not in log
    assert log.splitlines()[-1].startswith("hf-quant-cache: YoutuForCausalLM cannot run on quantized pages")


def test_the_dtype_is_the_caches_and_the_models_is_passed_on_with_all_other_flags(monkeypatch):
    calls, port = [], free_port()
    monkeypatch.setattr("hf_quant_cache.cli.server.serve", lambda *arguments: calls.append(arguments))
    assert main(f"serve --dtype int3 name --model-dtype float16 --port {port} --enable-cors".split()) == 0
    theirs = ["--dtype=float16", "--host=127.0.0.1", f"--port={port}", "name", "--enable-cors"]
    assert calls == [({"backend": "compressed-tensors", "dtype": "int3"}, theirs)]


def test_what_can_be_known_without_the_model_ends_in_one_line(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1, port {port}: Address already in use" in error_of(capsys, "serve", "model", "--port", port)
    assert "0-65535" in error_of(capsys, "serve", "model", "--port", 70000)
    assert "Name the model" in error_of(capsys, "serve", "--port", port)
    monkeypatch.setattr("transformers.utils.import_utils.is_serve_available", lambda: False)
    assert "pip install 'hf-quant-cache[serve]'" in error_of(capsys, "serve", "model", "--port", port)
