"""`hf-quant-cache serve`, with the real client, on a free loopback port."""

import copy
import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.cli import main

from ..calibration.subjects import some_texts, tiny_model, tiny_tokenizer
from ..serving.serve import batching as batching_config
from ..serving.serve import needs_batching
from .running import error_of
from .servers import free_port, has_a_progress_semaphore, kernel_calls, pages, serving, wait_for

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = [needs_batching, pytest.mark.filterwarnings("ignore:deprecated")]  # The client, on `max_tokens`.

COARSE = Config("int8", [[1.5]] * 2, [[0.7]] * 2)  # So that an answer shows whether the cache was ours.
TEXTS = some_texts(100, 90, 120)
TEXT = TEXTS[0]
CONTEXT = 2**17
MODEL, TOKENIZER = tiny_model(), tiny_tokenizer()
MODEL.generation_config.eos_token_id = None


def saved(folder, context=CONTEXT, **generation):
    model = tiny_model()
    model.config.max_position_embeddings = context
    vars(model.generation_config).update({"eos_token_id": None} | generation, _from_model_config=False)
    model.save_pretrained(folder / "model")
    TOKENIZER.save_pretrained(folder / "model")
    return folder / "model"


def tokens_after(text, config="int4", **settings):
    inputs = TOKENIZER.apply_chat_template([{"role": "user", "content": text}], return_tensors="pt")
    cache = {"cache_config": Config.dynamic(config) if isinstance(config, str) else config} if config else {}
    return MODEL.generate(**inputs, max_new_tokens=8, **cache, **settings)[0, -8:].tolist()


def generated(*args, **settings):
    return TOKENIZER.decode(tokens_after(*args, **settings), skip_special_tokens=True)


@pytest.fixture(scope="module")
def sequential(tmp_path_factory):
    with serving(saved(tmp_path_factory.mktemp("serve")), "--dtype", "int4") as server:
        yield server


@pytest.fixture(scope="module")
def batching(tmp_path_factory):
    with serving(saved(tmp_path_factory.mktemp("serve")), "--dtype", "int4", "--continuous-batching") as server:
        yield server


@pytest.fixture(params=["sequential", "batching"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.mark.slow
class TestEitherServer:
    def test_runs_the_kernel_that_it_logs(self, server, stream):
        assert server.chat(TEXT, stream) == (generated(TEXT), "length", 8)
        server.in_model(kernel_calls)
        server.chat(TEXT, stream, stop="never")
        assert server.in_model(kernel_calls) == (2 * 7, 0)
        assert server.log().count("KV cache") == server.log().count("KV cache: dynamic int4; kernel: cpu, fused") == 1

    def test_ends_before_the_first_stop_string(self, server, stream):
        for ask in (server.chat, server.complete):
            whole, words = (text := ask(TEXT)[0]), text.split()
            for stop in (words[3], f"{words[2][1:]} {words[3][:2]}", words[0], whole[-6:]):
                text, reason, tokens = ask(TEXT, stream, stop=["never", stop])
                assert (text, reason) == (whole[: whole.index(stop)], "stop")
                assert tokens == len(whole[: whole.index(stop) + len(stop)].split())
            assert ask(TEXT, stream, stop=f"{words[-1]} and more") == (
                whole,
                "length",
                8,
            )  # What was held back is sent.

    def test_stops_computing_at_a_stop_string(self, server):
        first = generated(TEXT).split()[0]
        assert server.chat(TEXT, stop=first, max_tokens=100_000) == ("", "stop", 1)
        wait_for(lambda: server.in_model(kernel_calls) == (0, 0))

    def test_samples_a_greedy_model_only_when_asked(self, server, stream):
        def answers(**fields):
            return {server.chat(TEXT, stream, **fields)[0] for _ in range(3)}

        assert len(answers(temperature=1.5)) == len(answers(top_p=0.99)) == 3
        greedy = {generated(TEXT)}
        assert answers() == answers(temperature=0) == answers(temperature=1e-30) == greedy
        assert answers(temperature=1.5, top_p=0.001) == greedy

    def test_repeats_a_seeded_answer_beside_other_requests(self, server, stream):
        def answer(seed):
            return server.chat(TEXT, stream, temperature=1.5, seed=seed)[0]

        with ThreadPoolExecutor() as pool:
            one, free, other, again = pool.map(answer, [1, None, 2, 1])
        after = [(answer(1), answer(None)) for _ in range(2)]
        assert one == again == after[0][0] and len({one, free, other, after[0][1], after[1][1]}) == 5

    @pytest.mark.parametrize(("presence", "frequency"), [(-2, 0), (0, -0.7)])
    def test_applies_penalties_as_openai_defines_them(self, server, presence, frequency):
        def penalise(ids, scores):
            counts = torch.bincount(ids[0, 102:], minlength=scores.shape[1])
            return scores - presence * (counts > 0) - frequency * counts

        expected = generated(TEXT, logits_processor=[penalise])
        assert (
            server.chat(TEXT, presence_penalty=presence, frequency_penalty=frequency)[0] == expected != generated(TEXT)
        )

    def test_takes_biases_limits_and_a_generation_config(self, server, stream):
        for ask in (server.chat, server.complete):
            assert ask(TEXT, stream, logit_bias={"10": 100}, max_tokens=3) == ("w7 w7 w7", "length", 3)
        assert server.chat(TEXT, stream, max_completion_tokens=2)[2] == 2
        settings = {"repetition_penalty": 0.5, "cache_implementation": "static", "transformers_version": "5"}
        extra = {"generation_config": json.dumps(settings)}
        assert (
            server.chat(TEXT, stream, extra_body=extra)[0] == generated(TEXT, repetition_penalty=0.5) != generated(TEXT)
        )
        extra = {"generation_config": json.dumps({"eos_token_id": tokens_after(TEXT)[0]})}
        assert server.chat(TEXT, stream, max_tokens=1, extra_body=extra)[1:] == ("stop", 1)

    def test_answers_through_the_responses_endpoint(self, server):
        fields = {"model": server.name, "input": TEXT, "max_output_tokens": 8}
        *_, last = server.client.responses.create(**fields, stream=True)
        assert server.client.responses.create(**fields).output_text == last.response.output_text == generated(TEXT)
        assert server.client.responses.create(**fields, temperature=2).output_text != generated(TEXT)

    def test_refuses_by_name_what_it_cannot_honour(self, server, stream):
        for name, value in [
            *(("temperature", value) for value in (-1, "hot")),
            *(("logit_bias", value) for value in ({"64": 1}, {"a": 1})),
            *(("stop", value) for value in ([3], ["a"] * 65)),
            ("top_p", 1.5),
            ("seed", 2**70),
            ("presence_penalty", 3),
            ("frequency_penalty", -3),
            ("max_tokens", 0),
            ("n", 2),
            ("logprobs", True),
            ("response_format", {"type": "json_object"}),
            ("generation_config", "[1]"),
        ]:
            with pytest.raises(openai.BadRequestError, match=name):
                server.chat(TEXT, stream, extra_body={name: value})
        for name, value in [("trust_remote_code", True), ("top_k", -1)]:
            with pytest.raises(openai.BadRequestError, match=name):
                server.chat(TEXT, stream, extra_body={"generation_config": json.dumps({name: value})})
        with pytest.raises(openai.BadRequestError, match="no tokens"):
            server.complete("", stream)
        assert server.chat(TEXT, stream, n=1, logprobs=False, response_format={"type": "text"})[0] == generated(TEXT)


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


@pytest.mark.slow
def test_a_request_may_use_the_context_that_yarn_adds(tmp_path):
    folder, config = saved(tmp_path), tiny_model().config
    config.max_position_embeddings = 64
    config.rope_parameters |= {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    config.save_pretrained(folder)
    with serving(folder) as server:
        assert server.chat(TEXT, max_tokens=100)[1:] == ("length", 128 - 102)
        with pytest.raises(openai.BadRequestError, match="at most 128"):
            server.chat(f"{TEXT} {TEXT}")


@pytest.mark.slow
def test_continuous_batching_serves_several_clients_and_frees_the_pages_of_one_that_leaves(batching):
    expected, messages = [generated(text) for text in TEXTS], [{"role": "user", "content": TEXT}]
    endless = {"model": batching.name, "messages": messages, "max_tokens": 130_000, "stream": True}
    with batching.client.chat.completions.create(**endless) as stream, ThreadPoolExecutor() as pool:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert list(pool.map(lambda text: batching.chat(text, stream=True)[0], TEXTS)) == expected
        assert batching.in_model(pages)["held"] > 0
    wait_for(lambda: batching.in_model(pages)["held"] == 0)
    state = batching.in_model(pages)
    assert state["dtype"] == "int4" and 0 < state["stats"].fused_calls < 2 * 100_000
    assert state["stats"].allocated_bytes < 2**24
    assert batching.chat(TEXTS[1])[0] == expected[1]
    assert batching.log().count("KV cache: dynamic int4; kernel: cpu, fused, with continuous batching") == 1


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
    tiny_model("youtu").save_pretrained(folder)  # Latent attention reads a dequantized history.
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
    tiny_model("youtu").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    flags = "--continuous-batching", "--cb-num-blocks", "16", "--device", "cpu", "--port", str(free_port())
    assert main(["serve", str(tmp_path), *flags]) == 1
    log = capfd.readouterr().err
    assert "Traceback" not in log
    assert log.splitlines()[-1].startswith("hf-quant-cache: YoutuForCausalLM cannot run on quantized pages")


def test_a_model_that_is_refused_at_its_first_step_logs_no_traceback(caplog, monkeypatch):
    from hf_quant_cache.cli.server.runners import BatchingRunner

    model = tiny_model()
    model.generation_config.cache_config = COARSE
    own = model.model.layers[1].self_attn
    own.config = copy.deepcopy(own.config)  # So it stays with SDPA.
    monkeypatch.setattr(logging.getLogger("ContinuousBatchingLogger"), "handlers", [caplog.handler])
    with pytest.raises(ValueError, match="without its attention function"):
        BatchingRunner(COARSE, model, TOKENIZER, None, batching_config())
    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_the_models_process_has_no_semaphore_to_leak_when_it_is_terminated(sequential):
    sequential.chat(TEXT)
    assert not sequential.in_model(has_a_progress_semaphore)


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
