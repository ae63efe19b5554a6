"""`generate --context-file --cache-file`."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT
from hf_quant_cache.cli import generate, main
from hf_quant_cache.integration import long_prompts

from .. import families
from ..calibration.subjects import saved_model, some_texts, tiny_model, tiny_tokenizer
from .running import error_of

[TEXT], [OTHER] = some_texts(300), some_texts(100, seed=1)
TOKENS = 300  # The template's first, and all words but the last, which this tokenizer joins to the question.


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model_and_a_document(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(long_prompts, "STEP_TOKENS", 128)
    monkeypatch.setattr(long_prompts, "EXACT_TOKENS", 128)
    saved_model(tmp_path / "model")
    (tmp_path / "manual.txt").write_text(TEXT, encoding="utf-8")


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens and the last logits of each step of the latest run."""
    seen, load = [], generate.load_model

    def load_watched(arguments):
        seen.clear()
        model = load(arguments)
        model.register_forward_hook(
            lambda _, __, inputs, output: seen.append((inputs["input_ids"].shape[1], output.logits[0, -1])),
            with_kwargs=True,
        )
        return model

    monkeypatch.setattr(generate, "load_model", load_watched)
    return seen


def command(*flags, question="w1 w2 w3", file="manual.safetensors"):
    files = ["--context-file", "manual.txt", *(["--cache-file", file] if file else [])]
    return ["generate", "model", question, *files, "--device", "cpu", "--max-new-tokens", "2", *flags]


def ask(capsys, *flags, **options):
    """What the command says on standard error."""
    capsys.readouterr()
    assert main(command(*flags, **options)) == 0
    output, notes = capsys.readouterr()
    assert output.endswith("kernel: cpu, fused\n")
    return notes


def error_against_one_pass(steps, text):
    """Of the first token's logits. The answer's second token takes the last step."""
    ids = tiny_tokenizer().apply_chat_template(
        [{"role": "user", "content": f"{text}\n\nw1 w2 w3"}], return_tensors="pt"
    )
    return (steps[-2][1] - AutoModelForCausalLM.from_pretrained("model")(**ids).logits[0, -1]).abs().max().item()


def test_a_later_question_reads_only_itself_and_gets_the_answer_of_a_first_one(capsys, steps, tmp_path):
    assert re.search("Reading the document: 100%.* 300/300", ask(capsys, question="w9"))
    assert [tokens for tokens, _ in steps[:3]] == [128, 128, 44]
    saved = (tmp_path / "manual.safetensors").stat()
    notes = ask(capsys)
    assert f"Reused {TOKENS} tokens\n" in notes and "Reading" not in notes and "changed" not in notes
    assert sum(tokens for tokens, _ in steps) < 10
    assert (tmp_path / "manual.safetensors").stat().st_mtime_ns == saved.st_mtime_ns
    assert error_against_one_pass(steps, TEXT) < 0.01
    reused = steps[-2][1]
    ask(capsys, file="fresh.safetensors")
    torch.testing.assert_close(steps[-2][1], reused, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "words", "added", "reused"),
    [
        ("llama", 150, OTHER, 151),
        ("llama", 300, OTHER, 300),
        ("llama", 150, "", 149),
        ("gemma3_text", 300, OTHER, 300),
        ("gemma3_text", 150, OTHER, 0),
        ("lfm2", 300, OTHER, 300),
        ("lfm2", 298, OTHER, 0),
    ],
    ids=lambda value: str(value)[:11],
)
def test_of_a_changed_document_only_what_still_matches_is_reused(capsys, steps, tmp_path, family, words, added, reused):
    saved_model(tmp_path / "model", family)
    ask(capsys)
    text = " ".join([*TEXT.split()[:words], added]).strip()
    (tmp_path / "manual.txt").write_text(text, encoding="utf-8")
    notes = ask(capsys)
    assert "The document has changed" in notes and f"Reused {reused} tokens\n" in notes
    assert error_against_one_pass(steps, text) < 0.02
    assert f"Reused {len(text.split())} tokens\n" in ask(capsys)


def other_weights(folder):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data.neg_()
    model.save_pretrained(folder / "model")


def other_rope(folder):
    config = json.loads((folder / "model/config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 10
    (folder / "model/config.json").write_text(json.dumps(config))


def one_flipped_bit(folder):
    data = bytearray((folder / "manual.safetensors").read_bytes())
    data[-3000] ^= 1
    (folder / "manual.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (other_weights, [], "model has changed: .* other weights"),
        (other_rope, [], "model has changed: .* `rope_parameters`"),
        (lambda folder: saved_model(folder / "model", "gemma3_text"), [], "model has changed: .* other layers"),
        (None, ["--model-dtype", "bfloat16"], "model has changed: .* other weights"),
        (None, ["--fp8-linears"], "model has changed"),
        (None, ["--dtype", "int4"], "format has changed: .* holds dynamic int8"),
        (one_flipped_bit, [], "damaged"),
    ],
)
def test_a_stale_cache_is_named_and_replaced(capsys, tmp_path, change, flags, cause):
    ask(capsys)
    if change:
        change(tmp_path)
    notes = ask(capsys, *flags)
    assert re.search(cause, notes) and "Reused 0 tokens\n" in notes
    assert f"Reused {TOKENS} tokens\n" in ask(capsys, *flags)


def test_other_scales_count_as_another_format(capsys, tmp_path):
    for name, scale in (("fine", 0.02), ("coarse", 0.04)):
        Config("int8", [[scale]] * 2, [[scale]] * 2).save_pretrained(tmp_path / name)
    ask(capsys, "--cache-config", "fine")
    assert f"Reused {TOKENS} tokens" in ask(capsys, "--cache-config", "fine")
    assert "static int8 with other settings" in ask(capsys, "--cache-config", "coarse")
    assert CompressedTensorsCache.load("manual.safetensors").config.key_scales == ((0.04,),) * 2


@pytest.mark.parametrize("original", [200, 302], ids=["within the document", "within the question"])
def test_longrope_uses_its_long_frequencies_for_the_whole_document(capsys, steps, tmp_path, original):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {"original_max_position_embeddings": original, "max_position_embeddings": 1024, "rope_parameters": rope}
    families.tiny_model("Phi-3", **settings).save_pretrained(tmp_path / "model")
    for _ in range(2):
        ask(capsys)
        assert error_against_one_pass(steps, TEXT) < 0.03


def chat_cache(file):
    cache = CompressedTensorsCache(Config.dynamic("int8"))
    tiny_model()(torch.ones(1, 4).long(), **{CACHE_ARGUMENT: cache})
    cache.save(file)


@pytest.mark.parametrize(
    "write",
    [lambda file: file.write_text("my notes"), lambda file: save_file({"token_ids": torch.ones(1)}, file), chat_cache],
)
def test_a_file_that_the_command_did_not_write_is_left_alone(capsys, tmp_path, write):
    write(tmp_path / "mine")
    before = (tmp_path / "mine").read_bytes()
    assert "left as it is" in error_of(capsys, *command(file="mine"))
    assert (tmp_path / "mine").read_bytes() == before


def test_a_document_as_windows_saves_it_is_the_same_document(capsys, tmp_path):
    (tmp_path / "manual.txt").write_bytes(f"{TEXT} \n {OTHER}".encode())
    ask(capsys, file="new/folder/cache")
    (tmp_path / "manual.txt").write_bytes(f"{TEXT} \r\n {OTHER} \r\n".encode("utf-8-sig"))
    assert "Reading" not in ask(capsys, file="new/folder/cache")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"w1 " * 2050, "has 2,054 tokens, and the model takes 2,048"),
        (b"w1 " * 10**6, "has more than"),
        (b"w1 " * 6 * 10**6, "limit of 16,777,216 characters"),
        ("café".encode("cp1252"), "not UTF-8"),
        ("w1".encode("utf-16-le"), "NUL"),
        (b" \n", "empty"),
    ],
    ids=range(6),
)
def test_a_bad_document_is_refused_before_the_model_loads(capsys, tmp_path, monkeypatch, data, cause):
    monkeypatch.delattr(generate, "load_model")
    (tmp_path / "manual.txt").write_bytes(data)
    assert cause in error_of(capsys, *command())
    assert not (tmp_path / "manual.safetensors").exists()


def test_a_cache_file_needs_a_document_and_a_place(capsys):
    assert "--context-file" in error_of(capsys, "generate", "model", "w1", "--cache-file", "cache")
    assert "not a folder" in error_of(capsys, *command(file="manual.txt/cache"))
