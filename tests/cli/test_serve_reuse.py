"""The server's budget and its stored prompts, with the real client, with and without batching."""

import json
import logging
import socket
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import transformers
from PIL import Image

from hf_quant_cache.bench import conversation

from ..calibration.subjects import saved_model, some_texts, tiny_tokenizer
from ..families import tiny_model
from ..serving.serve import needs_batching
from .running import error_of, output_of
from .servers import KEYS, TEXT, memory_peak, saved, serving

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = [needs_batching, pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

each_way = pytest.mark.parametrize("way", [(), ("--continuous-batching",)], ids=["sequential", "batching"])


@each_way
def test_requests_and_stored_prompts_share_one_budget(tmp_path, way):
    budget, flags = 200_000, [*way, "--cb-block-size=64" if way else "--compile", "--min-dtype=int8"]
    with serving(saved(tmp_path), "--max-cache-memory", budget, *flags) as server, ThreadPoolExecutor(8) as pool:
        assert server.metrics()["store_memory_bytes"] == server.in_model(memory_peak) == 0
        texts = some_texts(*[250] * 7, 700)  # Together, more than twice the budget.
        assert [reply[1:] for reply in pool.map(server.chat, texts)] == [("length", 8)] * 8
        assert [server.ask(texts[0], salt="kept").cached for _ in range(2)] == [0, 232]

        for stream, text, limit in ((False, TEXT, 2000), (True, " ".join(texts), None)):
            with pytest.raises(openai.BadRequestError, match="raise --max-cache-memory") as caught:
                server.chat(text, stream, max_tokens=limit)
            assert caught.value.code == "context_length_exceeded"
        assert server.ask(texts[0], salt="kept").cached == 232  # What was refused has evicted nothing.

        _, reason, tokens = server.chat(texts[-1], max_tokens=None)
        assert reason == "length" and 100 < tokens < 500
        assert 0.9 * budget < server.in_model(memory_peak) <= budget


@each_way
def test_a_folder_outlives_the_server_and_neither_it_nor_the_log_has_a_secret(tmp_path, way, caplog, monkeypatch):
    model, salt = saved(tmp_path), "a-secret-salt"
    flags = *way, "--prompt-folder", tmp_path / "prompts", "--log-level=debug", "--enable-log-requests"
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [caplog.handler])
    with serving(model, *flags, log=tmp_path / "first.log") as server:
        first = server.ask(TEXT, salt=salt)
    with serving(model, *flags, "--prompt-memory=0") as server:
        strangers = [server.ask(TEXT), server.ask(TEXT, salt=salt, key=KEYS[1])]
        again = server.ask(None, salt=salt, prompt=f"<s> {TEXT} </s> {first.choices[0].text} {TEXT}")
        assert [each.cached for each in (first, *strangers)] == [0, 0, 0] and again.cached >= 102
        assert server.metrics()["store_memory_bytes"] == 0 < server.metrics()["store_disk_bytes"]
    written = [caplog.text.encode(), *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())]
    assert TEXT[:50] in caplog.text
    assert not any(secret.encode() in each for each in written for secret in (salt, *KEYS))


@pytest.mark.parametrize(
    ("family", "flags", "cached"),
    [("lfm2", (), 82), ("llama", ("--prompt-memory=0", "--continuous-batching"), 0)],
    ids=["hybrid", "off"],
)
def test_a_repeated_prompt(tmp_path, family, flags, cached):
    with serving(saved_model(tmp_path / "model", family), *flags) as server:
        assert [server.ask(TEXT, salt="same").cached for _ in range(2)] == [0, cached]


@pytest.mark.hub
def test_a_real_model_reuses_its_history_in_each_of_ten_turns(tmp_path):
    sums = [f"What is {number} + 1?" for number in range(8)]
    questions, messages, before = ["My name is Ada. Say hello.", *sums, "What is my name?"], [], None
    with serving(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), "--model-dtype=float32", log=tmp_path / "log") as server:
        for turn, question in enumerate(questions):
            messages.append({"role": "user", "content": question})
            reply = server.ask(messages, stream=turn % 2, salt="chat", max_tokens=2 if question in sums else 8)
            messages.append({"role": "assistant", "content": reply.choices[0].text})
            history = 0 if before is None else before.total_tokens - 1  # An answer's last token is never read.
            assert reply.cached == min(history, reply.usage.prompt_tokens - 20) * bool(history)
            before = reply.usage
        assert "Ada" in messages[-1]["content"] and server.metrics()["dequantized_calls"] == 0


def test_bench_times_a_chat_in_both_servers(tmp_path, capsys, monkeypatch):
    commands = []

    @contextmanager
    def in_a_thread(command):
        """Six new processes would take a minute, so ours stands in for transformers' too."""
        commands.append(command[:3])
        flags = command[4:] if command[:3] == [*conversation.OURS] else ["--prompt-memory=0"]
        with serving(Path(command[3]), *flags) as server:
            yield server.client.base_url.port

    monkeypatch.setattr(conversation, "running", in_a_thread)
    monkeypatch.setattr(conversation, "ANSWER_TOKENS", 2)
    output_of(capsys, "bench", saved(tmp_path), "--chat", "100x2", "--device=cpu", "--json", tmp_path / "times.json")
    rows = json.loads((tmp_path / "times.json").read_text())["chat"]
    assert commands == [[*each] for each in (conversation.STOCK, conversation.OURS, conversation.OURS) * 2]
    assert [(row["server"], row["cached_tokens"] > 120) for row in rows] == [
        ("transformers", False),
        ("int8", True),
    ] * 2
    assert all(row["later_over_first"] == row["later_ms"] / row["first_ms"] for row in rows)
    assert "neither a random model" in error_of(capsys, "bench", "random-toy", "--chat", "100x2")


def test_bench_waits_for_a_server_ends_it_and_says_why_one_did_not_start():
    listen = "import socket, sys; held = socket.create_server(('127.0.0.1', int(sys.argv[2][7:])))"
    with conversation.running(["-uc", f"{listen}; print('Uvicorn running'); held.accept(); held.accept()"]) as port:
        socket.create_connection(("127.0.0.1", port)).close()
    with pytest.raises(ValueError, match="did not start: no model"), conversation.running(["-c", "exit('no model')"]):
        pass


def test_an_image_is_reused_only_if_it_is_the_same_and_never_comes_from_the_servers_disk(tmp_path):
    tokenizer, sizes = tiny_tokenizer(), {"size": {"shortest_edge": 8}, "crop_size": 8}
    parts = "{% for part in messages[0].content %}{{ part.text or '<unk>' }} {% endfor %}"
    options = {"image_token": "<unk>", "patch_size": 4, "chat_template": parts}
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(**sizes), tokenizer, **options)
    for each in (tiny_model("LLaVA"), processor):
        each.save_pretrained(tmp_path / "model")

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": TEXT}]
        return server.ask([{"role": "user", "content": content}], salt="same", max_tokens=1).cached

    def picture(colour):
        Image.new("RGB", (8, 8), colour).save(tmp_path / "picture.png")
        return f"data:image/png;base64,{b64encode((tmp_path / 'picture.png').read_bytes()).decode()}"

    with serving(tmp_path / "model", "--continuous-batching") as server:
        assert [ask(picture(colour)) for colour in ("red", "blue", "red")] == [0, 0, 84]
        with pytest.raises(openai.BadRequestError, match="must come as a data"):
            ask(str(tmp_path / "picture.png"))
