"""`hf-quant-cache serve`, with the real client, on a free loopback port."""

import copy
import logging
import multiprocessing
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cli import main

from ..calibration.subjects import tiny_model, tiny_tokenizer
from ..processes import warm_context
from ..serving.serve import batching as batching_config
from ..serving.serve import needs_batching
from .running import error_of
from .servers import (
    TEXT,
    TEXTS,
    TOKENIZER,
    free_port,
    generated,
    has_a_progress_semaphore,
    kernel_calls,
    saved,
    serving,
    start_quickly,
)

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = [needs_batching, pytest.mark.filterwarnings("ignore:deprecated")]  # The client, on `max_tokens`.

COARSE = Config("int8", [[1.5]] * 2, [[0.7]] * 2)  # So that an answer shows whether the cache was ours.


@pytest.mark.slow
def test_requests_are_answered_from_the_cache_also_when_compiling_asks_for_another(tmp_path):
    COARSE.save_pretrained(tmp_path / "scales")
    expected = [generated(text, COARSE) for text in TEXTS]
    assert expected != [generated(text, None) for text in TEXTS]
    flags = "--cache-config", tmp_path / "scales", "--compile", "--max-model-len", 128
    folder = saved(tmp_path, context=1300, cache_implementation="hybrid")
    with serving(folder, *flags) as server, ThreadPoolExecutor() as pool:
        assert [text for text, *_ in pool.map(server.chat, TEXTS)] == expected
        assert server.chat(TEXT, stream=True)[0] == expected[0]
        server.in_model(kernel_calls)
        assert server.chat(TEXT, max_tokens=5000)[1:] == ("length", 1300 - 102)  # All that the context has room for.
        assert server.in_model(kernel_calls) == (2 * (1300 - 103), 0)
        assert server.log().count("KV cache: static int8; kernel: cpu, fused\n") == 1


def fp8_weights(model, processor):
    return sum(weight.dtype.itemsize == 1 for weight in model.parameters())


@pytest.mark.slow
def test_a_request_may_use_the_context_that_yarn_adds_also_with_fp8_linears(tmp_path):
    folder, config = saved(tmp_path), tiny_model().config
    config.max_position_embeddings = 64
    config.rope_parameters |= {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    config.save_pretrained(folder)
    with serving(folder, "--fp8-linears") as server:
        assert server.chat(TEXT, max_tokens=100)[1:] == ("length", 128 - 102)
        assert server.in_model(fp8_weights) == 14
        with pytest.raises(openai.BadRequestError, match="at most 128"):
            server.chat(f"{TEXT} {TEXT}")
        assert not server.in_model(has_a_progress_semaphore)  # It would leak when that process is terminated.


@pytest.mark.slow
def test_when_pages_run_out_requests_wait_and_one_that_can_never_fit_gets_a_400(tmp_path):
    flags = "--continuous-batching", "--compile", "--cb-num-blocks", 3, "--cb-block-size", 64
    with serving(saved(tmp_path), *flags) as server, ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(server.chat, text, stream, max_tokens=60) for text in TEXTS for stream in (False, True)]
        for stream in (False, True):
            for text, limit in ((TEXT, 91), (f"{TEXT} {TEXT}", None)):
                with pytest.raises(openai.BadRequestError, match="holds at most 192"):
                    server.chat(text, stream, max_tokens=limit)
        assert [request.result()[1:] for request in waiting] == [("length", 60)] * 6
        assert server.chat(TEXT, max_tokens=None)[1:] == ("length", 192 - 102)
        attended, read = server.in_model(kernel_calls)
        assert (attended >= 2 * 89, read) == (True, 0)
        with pytest.raises(openai.BadRequestError, match="num_beams"):
            server.chat(TEXT, True, extra_body={"generation_config": '{"num_beams": 2}'})


@pytest.mark.slow
def test_the_log_tells_when_the_kernel_did_not_run_and_a_parsed_answer_ends_at_a_stop_string(tmp_path):
    folder, tokenizer = tmp_path / "model", tiny_tokenizer()
    tiny_model("diffllama").save_pretrained(folder)  # It splits its values, so it reads a dequantized history.
    tokenizer.response_template = {"start_anchor": "</s>", "fields": {"content": {"content": "text"}}}
    tokenizer.save_pretrained(folder)
    with serving(folder) as server:
        whole = server.chat(TEXT)[0]
        stop = whole.split()[3][1:]
        for stream in (False, True):
            assert server.chat(TEXT, stream, stop=stop)[:2] == (whole[: whole.index(stop)], "stop")
        attended, read = server.in_model(kernel_calls)
        assert ("kernel: cpu, dequantized\n" in server.log(), "fused" in server.log()) == (attended == 0, attended > 0)
        assert (read > 0) == (attended == 0)


@pytest.mark.slow
def test_a_model_that_is_refused_in_its_own_process_ends_in_one_line(tmp_path, capfd, monkeypatch):
    tiny_model("lfm2").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    flags = "--continuous-batching", "--cb-num-blocks", "16", "--device", "cpu", "--port", str(free_port())
    start_quickly(monkeypatch, tmp_path / "log")
    assert main(["serve", str(tmp_path), *flags]) == 1
    log = (tmp_path / "log").read_text() + capfd.readouterr().err
    assert "Traceback" not in log
    assert log.splitlines()[-1].startswith("hf-quant-cache: Lfm2ForCausalLM cannot run on quantized pages")


def test_a_model_that_is_refused_at_its_first_step_logs_no_traceback(caplog, monkeypatch):
    from hf_quant_cache.cli.server.batching import BatchingRunner
    from hf_quant_cache.cli.server.runner import Setup

    model = tiny_model()
    model.generation_config.cache_config = COARSE
    own = model.model.layers[1].self_attn
    own.config = copy.deepcopy(own.config)  # So it stays with SDPA.
    monkeypatch.setattr(logging.getLogger("ContinuousBatchingLogger"), "handlers", [caplog.handler])
    with pytest.raises(ValueError, match="without its attention function"):
        BatchingRunner(Setup(COARSE, {}, None), model, TOKENIZER, None, batching_config())
    assert "Traceback" not in caplog.text


def _serve_until_terminated(folder):
    import uvicorn
    from transformers.cli.serving import model_manager

    async def terminate(server):
        signal.raise_signal(signal.SIGTERM)

    model_manager.multiprocessing = SimpleNamespace(get_context=lambda _: multiprocessing.get_context("fork"))
    uvicorn.Server.main_loop = terminate
    sys.exit(main(["serve", str(folder), "--device", "cpu", "--port", str(free_port())]))


@pytest.mark.slow
def test_a_terminated_server_exits_in_order_so_that_it_leaves_no_semaphore_behind(tmp_path):
    process = warm_context().Process(target=_serve_until_terminated, args=[saved(tmp_path)])
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_the_dtype_is_the_caches_and_the_models_is_passed_on_with_all_other_flags(monkeypatch):
    calls, port = [], free_port()
    monkeypatch.setattr("hf_quant_cache.cli.server.serve", lambda *arguments: calls.append(arguments))
    assert main(f"serve --dtype int3 name --model-dtype float16 --port {port} --enable-cors".split()) == 0
    theirs = ["--dtype=float16", "--host=127.0.0.1", f"--port={port}", "name", "--enable-cors"]
    [(cache, api, flags)] = calls
    assert (cache.settings, api.keys, flags) == ({"backend": "compressed-tensors", "dtype": "int3"}, (), theirs)


def test_keys_come_from_the_flag_or_else_the_environment_and_none_may_be_empty(monkeypatch, capsys):
    keys, command = [], ["serve", "name", "--port", str(free_port())]
    monkeypatch.setattr("hf_quant_cache.cli.server.serve", lambda cache, api, flags: keys.append(api.keys))
    monkeypatch.setenv("HF_QUANT_CACHE_API_KEY", "one, two")
    assert (main(command), main([*command, "--api-key", "three"]), keys) == (0, 0, [("one", "two"), ("three",)])
    assert "key is empty" in error_of(capsys, *command, "--api-key", "")
    monkeypatch.setenv("HF_QUANT_CACHE_API_KEY", "")
    assert "key is empty" in error_of(capsys, *command)


def test_what_can_be_known_without_the_model_ends_in_one_line(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1, port {port}: Address already in use" in error_of(capsys, "serve", "model", "--port", port)
    assert "0-65535" in error_of(capsys, "serve", "model", "--port", 70000)
    assert "Name the model" in error_of(capsys, "serve", "--port", port)
    batching = "serve", "model", "--port", port, "--continuous-batching", "--max-cache-memory", "1GiB"
    assert "Leave one out" in error_of(capsys, *batching, "--cb-num-blocks", 4)
    assert "--evict does not go" in error_of(capsys, *batching, "--evict")
    monkeypatch.setattr("transformers.utils.import_utils.is_serve_available", lambda: False)
    assert "pip install 'hf-quant-cache[serve]'" in error_of(capsys, "serve", "model", "--port", port)
