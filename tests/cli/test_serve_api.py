"""The server against OpenAI's API, with the real client: every field that its page lists, with and without batching."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from ..serving.serve import needs_batching
from .servers import (
    KEYS,
    NAME,
    TEXT,
    TEXTS,
    TOKENIZER,
    generated,
    kernel_calls,
    output_after,
    pages,
    saved,
    serving,
    wait_for,
)

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = [needs_batching, pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

MESSAGES = [{"role": "user", "content": TEXT}]
TOOLS = [{"type": "function", "function": {"name": "w9", "parameters": {}}}]
LARGEST_REQUEST = 2**20
WITHOUT_EFFECT = {
    **dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), "someone"),
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "auto",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {},
    "prediction": {"type": "content", "content": "w1"},
}
REFUSED = {
    "response_format": {"type": "json_object"},
    "reasoning_effort": "low",
    "functions": [{"name": "f"}],
    "echo": True,
    "best_of": 2,
    "suffix": "w1",
    "previous_response_id": "resp_1",
}
covered = {*WITHOUT_EFFECT, *REFUSED}


def covers(*fields):
    covered.update(fields)
    return lambda test: test


@pytest.fixture(scope="module", params=[(), ("--continuous-batching",)], ids=["sequential", "batching"])
def server(request, tmp_path_factory):
    flags = "--dtype", "int4", "--served-model-name", NAME, "--max-request-size", LARGEST_REQUEST, *request.param
    with serving(saved(tmp_path_factory.mktemp("serve")), *flags, *(f"--api-key={key}" for key in KEYS)) as server:
        server.is_batching = bool(request.param)
        yield server


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def refusal_of(ask, *args, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(*args, **fields)
    error = caught.value
    assert error.body.keys() == {"message", "type", "param", "code"} and error.type == "invalid_request_error"
    assert error.code != "unsupported_parameter" or f"`{error.param}`" in error.body["message"]
    return error.status_code, error.param, error.code


def test_every_field_that_the_page_lists_has_a_test():
    page = (Path(__file__).parents[2] / "docs/server.md").read_text()
    rows = page.partition("\n## Request fields")[2].partition("\n## ")[0]
    assert {
        name for cell in re.findall(r"^\| (.*?) \|", rows, re.M) for name in re.findall(r"`(\w+)`", cell)
    } == covered


@covers("messages", "stream", "stream_options")
def test_runs_the_kernel_that_it_logs_and_counts(server, stream):
    assert server.chat(TEXT, stream) == (generated(TEXT), "length", 8)
    server.in_model(kernel_calls)
    before = server.metrics()
    server.chat(TEXT, stream, stop="never")
    assert server.in_model(kernel_calls) == (2 * 7, 0)
    gains = {name: value - before[name] for name, value in server.metrics().items() if not name.endswith("bytes")}
    tokens = {"prompt_tokens": 102, "reused_tokens": 0, "generated_tokens": 8}
    assert gains == tokens | {"fused_calls": 2 * 7, "dequantized_calls": 0}
    line = "KV cache: dynamic int4; kernel: cpu, fused" + ", with continuous batching" * server.is_batching
    assert server.log().count("KV cache: d") == server.log().count(f"{line}\n") == 1


def test_a_stream_begins_with_the_role_and_ends_as_openais_does(server):
    create = server.client.chat.completions.with_streaming_response.create
    with create(model=NAME, messages=MESSAGES, max_tokens=2, stream=True) as reply:
        *events, end = (line.removeprefix("data: ") for line in reply.iter_lines() if line)
    assert end == "[DONE]" and not any("usage" in event for event in events)
    with server.client.chat.completions.stream(model=NAME, messages=MESSAGES, max_tokens=2, n=2, stop="w") as chunks:
        messages = [choice.message for choice in chunks.get_final_completion().choices]
    assert [(message.role, message.content) for message in messages] == [("assistant", "")] * 2


@covers("stop")
def test_ends_before_the_first_stop_string(server, stream):
    for ask in (server.chat, server.complete):
        whole, words = (text := ask(TEXT)[0]), text.split()
        for stop in (words[3], f"{words[2][1:]} {words[3][:2]}", words[0], whole[-6:]):
            text, reason, tokens = ask(TEXT, stream, stop=["never", stop])
            assert (text, reason) == (whole[: whole.index(stop)], "stop")
            assert tokens == len(whole[: whole.index(stop) + len(stop)].split())
        assert ask(TEXT, stream, stop=f"{words[-1]} and more") == (whole, "length", 8)  # What was held back is sent.


def test_stops_computing_at_a_stop_string(server):
    first = generated(TEXT).split()[0]
    assert server.chat(TEXT, stop=first, max_tokens=100_000) == ("", "stop", 1)
    wait_for(lambda: server.in_model(kernel_calls) == (0, 0))


@covers("temperature", "top_p")
def test_samples_a_greedy_model_only_when_asked(server, stream):
    def answers(**fields):
        return {server.chat(TEXT, stream, **fields)[0] for _ in range(3)}

    assert len(answers(temperature=1.5)) == len(answers(top_p=0.99)) == 3
    greedy = {generated(TEXT)}
    assert answers() == answers(temperature=0) == answers(temperature=1e-30) == greedy
    assert answers(temperature=1.5, top_p=0.001) == greedy


@covers("seed")
def test_repeats_a_seeded_answer_beside_other_requests(server, stream):
    def answer(seed):
        return server.chat(TEXT, stream, temperature=1.5, seed=seed)[0]

    with ThreadPoolExecutor() as pool:
        one, free, other, again = pool.map(answer, [1, None, 2, 1])
    after = [(answer(1), answer(None)) for _ in range(2)]
    assert one == again == after[0][0] and len({one, free, other, after[0][1], after[1][1]}) == 5


@covers("presence_penalty", "frequency_penalty")
@pytest.mark.parametrize(("presence", "frequency"), [(-2, 0), (0, -0.7)])
def test_applies_penalties_as_openai_defines_them(server, presence, frequency):
    def penalise(ids, scores):
        counts = torch.bincount(ids[0, 102:], minlength=scores.shape[1])
        return scores - presence * (counts > 0) - frequency * counts

    expected = generated(TEXT, logits_processor=[penalise])
    assert server.chat(TEXT, presence_penalty=presence, frequency_penalty=frequency)[0] == expected != generated(TEXT)


@covers("logit_bias", "max_tokens", "max_completion_tokens", "generation_config")
def test_takes_biases_limits_and_a_generation_config(server, stream):
    for ask, text in ((server.chat, "w7 w7 w7"), (server.complete, " w7 w7 w7")):  # That one goes on from its prompt.
        assert ask(TEXT, stream, logit_bias={"10": 100}, max_tokens=3) == (text, "length", 3)
    assert server.chat(TEXT, stream, max_completion_tokens=2)[2] == 2
    assert server.chat(TEXT, stream, max_tokens=None, extra_body={"generation_config": '{"max_length": 105}'})[2] == 3
    settings = {"repetition_penalty": 0.5, "cache_implementation": "static", "transformers_version": "5"}
    extra = {"generation_config": json.dumps(settings)}
    assert server.chat(TEXT, stream, extra_body=extra)[0] == generated(TEXT, repetition_penalty=0.5) != generated(TEXT)
    extra = {"generation_config": json.dumps({"eos_token_id": output_after(TEXT)[0, -8].item()})}
    assert server.chat(TEXT, stream, max_tokens=1, extra_body=extra)[1:] == ("stop", 1)


@covers("n")
def test_choices_are_forks_that_each_end_by_themselves(server, stream):
    def choices(text=TEXT, **fields):
        reply = server.ask(text, stream, n=3, temperature=1.5, seed=3, **fields)
        return [(each.text, each.finish_reason) for each in reply.choices], reply.usage

    before = server.metrics()
    free, usage = choices()
    assert len(set(free)) == 3 and (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (102, 24, 126)
    assert server.metrics()["fused_calls"] - before["fused_calls"] <= 2 * 8  # The prompt once, and then one batch.
    word = next(word for word in free[1][0].split()[1:] if word not in free[0][0])
    expected = [(text.partition(word)[0], "stop" if word in text else "length") for text, _ in free]
    assert choices(stop=word)[0] == expected
    ends = {"generation_config": json.dumps({"eos_token_id": TOKENIZER.convert_tokens_to_ids(word)})}
    assert [reason for _, reason in choices(extra_body=ends)[0][:2]] == ["length", "stop"]
    assert len(set(choices(None, prompt="w1")[0])) == 3
    assert [each.text for each in server.ask(TEXT, stream, n=2).choices] == [generated(TEXT)] * 2


@covers("logprobs", "top_logprobs")
def test_logprobs_are_the_models_own_whatever_the_temperature(server, stream):
    def entries(**fields):
        reply = server.ask(TEXT, stream, logprobs=True, **fields)
        return [(each.text, [entry for part in each.logprobs for entry in part.content]) for each in reply.choices]

    expected = torch.cat(output_after(TEXT, output_logits=True, return_dict_in_generate=True).logits).log_softmax(1)
    [(text, tokens)] = entries(top_logprobs=3)
    assert (
        "".join(each.token for each in tokens) == b"".join(bytes(each.bytes) for each in tokens).decode() == f" {text}"
    )
    top = torch.tensor([[other.logprob for other in each.top_logprobs] for each in tokens])
    assert (top - expected.topk(3).values).abs().max() < 1e-3
    assert [each.logprob for each in tokens] == top[:, 0].tolist()
    for text, (first, *rest) in entries(n=3, temperature=3, seed=0, logit_bias={"0": -100, "1": -100, "2": -100}):
        own = expected[0, 3:].log_softmax(0)[TOKENIZER.convert_tokens_to_ids(first.token.strip()) - 3]
        assert abs(first.logprob - own) < 0.2 and first.top_logprobs == []  # A fork reads its last token from codes.
        assert "".join(each.token for each in (first, *rest)) == f" {text}"
    [(text, kept)] = entries(stop=tokens[3].token + tokens[4].token[:2])
    assert "".join(each.token for each in kept) == f" {text}" and len(kept) <= 3


@covers("prompt")
def test_a_completion_has_logprobs_in_its_own_shape(server, stream):
    [choice] = server.ask(None, stream, prompt=[TEXT], logprobs=2).choices
    tokens, own, top, offsets = (
        [value for part in choice.logprobs for value in getattr(part, name)]
        for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert "".join(tokens) == choice.text == server.complete(TEXT)[0]
    assert all((TEXT + choice.text).startswith(token, offset) for token, offset in zip(tokens, offsets, strict=True))
    assert [(len(each), max(each.values())) for each in top] == [(2, logprob) for logprob in own]


@covers("input", "instructions", "max_output_tokens")
def test_answers_through_the_responses_endpoint(server):
    def respond(salt, **fields):
        fields = {"model": NAME, "input": TEXT, "max_output_tokens": 8} | fields
        return server.client.responses.create(**fields, extra_body={"cache_salt": salt})

    *events, last = respond("a", stream=True)
    streamed = "".join(each.delta for each in events if each.type == "response.output_text.delta")
    whole = respond("b")
    assert whole.output_text == last.response.output_text == streamed == generated(TEXT)
    assert (last.type, whole.status) == ("response.incomplete", "incomplete")
    assert respond("c", temperature=2).output_text != generated(TEXT)
    assert respond("d", instructions="w1 w2").usage.input_tokens == 106
    *_, again = respond("a", stream=True)
    cached = [each.usage.input_tokens_details.cached_tokens for each in (whole, respond("b"), again.response)]
    assert cached == [0, 82, 82]
    assert refusal_of(respond, "e", top_logprobs=2)[:2] == (400, "top_logprobs")


@covers("cache_salt")
def test_a_later_turn_reuses_only_its_own_users_history(server, stream):
    salt, before = f"a salt, {stream}", server.metrics()
    first = server.ask(TEXTS[1], stream, salt, max_tokens=30, logit_bias={"0": -100, "1": -100, "2": -100})
    history = f"<s> {TEXTS[1]} </s>{first.choices[0].text.join('  ')}{TEXT}"
    others = [{"salt": "another"}, {"salt": salt, "key": KEYS[1]}] if stream else []
    cached = [server.ask(None, stream, **each, prompt=history).cached for each in (*others, {"salt": salt})]
    assert (first.cached, cached[:-1]) == (0, [0] * len(others)) and cached[-1] in (92 + 29, 92 + 30)
    after = server.metrics()
    assert after["reused_tokens"] - before["reused_tokens"] == cached[-1]
    assert after["store_memory_bytes"] > before["store_memory_bytes"]


def test_a_client_that_leaves_frees_its_pages_and_keeps_its_prompt(server):
    endless = {"model": NAME, "messages": MESSAGES, "max_tokens": 130_000, "n": 2, "temperature": 1}
    endless["extra_body"] = {"cache_salt": "endless"}
    with server.client.chat.completions.create(**endless, stream=True) as chunks, ThreadPoolExecutor() as pool:
        next(chunks)
        wait_for(lambda: server.metrics()["cache_bytes"] > 0)
        if server.is_batching:
            assert list(pool.map(lambda text: server.chat(text, stream=True)[0], TEXTS)) == list(map(generated, TEXTS))
            assert server.in_model(pages) > 0 and server.metrics()["cache_bytes"] < 2**24
    with pytest.raises(openai.APITimeoutError):
        server.client.chat.completions.create(**endless, timeout=0.3)
    wait_for(lambda: server.in_model(pages) == 0 if server.is_batching else server.metrics()["cache_bytes"] == 0)
    wait_for(lambda: server.in_model(kernel_calls) == (0, 0))
    assert server.ask(TEXT, salt="endless").cached == 82


def test_a_request_that_fails_amid_its_answer_ends_alone_and_frees_its_pages(server, stream):
    bad = {"generation_config": '{"forced_eos_token_id": 999}'}  # It is looked up at the last token.
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(server.ask, TEXTS[1], stream, "failing", extra_body=bad)
        assert server.chat(TEXT)[0] == generated(TEXT)
    with pytest.raises(openai.APIError, match="999"):
        failing.result()
    wait_for(lambda: server.in_model(pages) == 0 if server.is_batching else server.metrics()["cache_bytes"] == 0)
    assert server.ask(TEXTS[1], salt="failing").cached == 72


def test_fields_without_a_bearing_on_the_answer_are_taken(server):
    neutral = {"response_format": {"type": "text"}, "best_of": 1, "echo": False, "audio": None, "tools": []}
    assert server.chat(TEXT, n=1, logprobs=False, extra_body=WITHOUT_EFFECT | neutral)[0] == generated(TEXT)


def test_refuses_by_name_what_it_cannot_honour(server, stream):
    for name, value in [*REFUSED.items(), ("never_heard_of", 1)]:
        for ask in (server.chat, server.complete):
            assert refusal_of(ask, TEXT, stream, extra_body={name: value}) == (400, name, "unsupported_parameter")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    for name, value in [
        *(("temperature", value) for value in (-1, "hot")),
        *(("logit_bias", value) for value in ({"64": 1}, {"a": 1})),
        *(("stop", value) for value in ([3], ["a"] * 65)),
        *(("messages", value) for value in (None, [], "w1", [{}], [{"role": "user", "content": [image]}])),
        *(("n", value) for value in (0, 129)),
        *(("generation_config", value) for value in ("[1]", '{"trust_remote_code": true}')),
        ("top_p", 1.5),
        ("seed", 2**70),
        ("presence_penalty", 3),
        ("frequency_penalty", -3),
        ("max_tokens", 0),
        ("top_logprobs", 2),
        ("tools", TOOLS),
        ("tool_choice", "required"),
        *(("chat_template_kwargs", value) for value in ({"chat_template": "w1"}, {"truncation": True})),
        ("cache_salt", 1),
        *(("generation_config", value) for value in ('{"eos_token_id": "z"}', '{"suppress_tokens": 3}')),
    ]:
        assert refusal_of(server.chat, TEXT, stream, extra_body={name: value})[:2] == (400, name)
    with pytest.raises(openai.BadRequestError, match="top_k"):
        server.chat(TEXT, stream, extra_body={"generation_config": '{"top_k": -1}'})
    for prompt in ("", ["w1", "w2"], [1, 2]):
        assert refusal_of(server.complete, prompt, stream)[:2] == (400, "prompt")
    assert refusal_of(server.chat, "w1 " * 2**17, stream) == (400, "messages", "context_length_exceeded")
    assert server.chat(TEXT, stream)[0] == generated(TEXT)


def test_beams_answer_without_batching_but_have_no_logprobs(server, stream):
    beams = {"extra_body": {"generation_config": '{"num_beams": 3}'}}
    assert refusal_of(server.chat, TEXT, stream, logprobs=True, **beams)[0] == 400
    if not server.is_batching:
        assert server.chat(TEXT, stream, **beams)[0] == generated(TEXT, num_beams=3) != generated(TEXT)


@covers("model")
def test_the_model_goes_by_its_served_name(server):
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve(NAME).id] == [NAME]
    assert refusal_of(server.chat, TEXT, model="gpt") == (404, "model", "model_not_found")
    assert refusal_of(server.client.models.retrieve, "gpt")[0] == 404


def test_all_but_the_health_check_need_a_key(server):
    stranger = server.client.with_options(api_key=KEYS[0][:-1])
    assert refusal_of(server.ask, TEXT, key=stranger.api_key) == (401, None, "invalid_api_key")
    for path in ("/metrics", "/v1/models"):
        assert refusal_of(stranger.get, server.url(path), cast_to=str)[0] == 401
    assert refusal_of(server.chat, TEXT, extra_headers={"Authorization": openai.omit})[0] == 401
    assert "ok" in stranger.get(server.url("/health"), cast_to=str)


def test_a_body_that_is_too_large_or_no_request_gets_an_error_in_openais_shape(server):
    def post(content, path="/chat/completions"):
        options = {"headers": {"Content-Type": "application/json"}}
        return refusal_of(server.client.post, path, cast_to=str, content=content, options=options)

    too_large = 413, None, "request_too_large"
    assert refusal_of(server.chat, "w" * LARGEST_REQUEST) == post(iter([b" " * 2**16] * 17)) == too_large
    lone_surrogates = b'{"messages": [{"role": "user", "content": "\\ud800"}]}', b'{"\\ud800": 1}'
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000, *lone_surrogates):
        assert post(content)[0] == 400
    assert post(b"{}", "/embeddings")[0] == 404


@covers("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
@pytest.mark.parametrize("flags", [(), ("--continuous-batching",)], ids=["sequential", "batching"])
def test_reasoning_and_tool_calls_are_parsed_out_of_the_text(tmp_path, flags):
    folder = saved(tmp_path)
    tokenizer = type(TOKENIZER).from_pretrained(folder)
    tokenizer.chat_template = "{{ 'w30 ' if tools }}{{ greeting }}{{ messages[0].role }} </s>"
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "reasoning_content": {"open": "w10", "close": "w12", "content": "text"},
        "tool_calls": {"open_pattern": r"w14 (?P<name>w\d+) ", "close": "w17", "repeats": True, "transform": call},
        "content": {"content": "text"},
    }
    tokenizer.response_template = {"start_anchor": "</s>", "fields": fields}
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(["</s>", *(f"w{number}" for number in range(10, 18))])
    script = {"sequence_bias": [[ids[at : at + 2], 100.0] for at in range(8)], "max_new_tokens": 8}
    with serving(folder, *flags) as server:
        asked = {"model": server.name, "tools": TOOLS, "extra_body": {"generation_config": json.dumps(script)}}
        chat, messages = server.client.chat.completions, [{"role": "developer", "content": "w1"}]
        whole = chat.create(**asked, messages=messages, logprobs=True).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(**asked, messages=messages, stream=True):
            state.handle_chunk(chunk)
        for choice in (whole, state.current_completion_snapshot.choices[0]):
            message, [called] = choice.message, (each.function for each in choice.message.tool_calls)
            parts = message.reasoning_content.strip(), message.content.strip(), called.name, called.arguments
            assert (*parts, choice.finish_reason) == ("w11", "w13", "w15", "w16", "tool_calls")
        assert " w11" not in [each.token for each in whole.logprobs.content]
        output = server.client.responses.create(**asked, input="w1").output
        assert [each.type for each in output] == ["reasoning", "message", "function_call"]

        def prompt_tokens(**fields):
            return server.ask("w1", **fields).usage.prompt_tokens

        greeting = {"chat_template_kwargs": {"greeting": "w1 w2 "}}
        counts = (
            prompt_tokens(tools=TOOLS),
            prompt_tokens(tools=TOOLS, tool_choice="none"),
            prompt_tokens(extra_body=greeting),
        )
        assert counts == (3, 2, 4)
        for tool in ({"function": {"name": "w9", "strict": True}}, {"function": 1}, {"type": "web_search"}):
            assert refusal_of(prompt_tokens, tools=[tool])[:2] == (400, "tools")

        script |= {"max_new_tokens": 12, "sequence_bias": [*script["sequence_bias"], [[ids[8], ids[5]], 100.0]]}
        asked["extra_body"] = {"generation_config": json.dumps(script)}
        replies = (chat.create(**asked, messages=messages, parallel_tool_calls=each) for each in (True, False))
        calls = [(len(each.choices[0].message.tool_calls), each.usage.completion_tokens) for each in replies]
        assert calls == [(2, 12), (1, 8)]
