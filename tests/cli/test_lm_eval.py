"""`hf-quant-cache lm-eval`, and the model that it registers."""

import configparser
import json
import sys
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT

from ..calibration.subjects import saved_model, some_texts, tiny_model, tiny_tokenizer
from ..integration.test_cutting import IDS, built
from .running import error_of, output_of

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow

STATIC = Config("int8", [[0.1]] * 2, [[0.1]] * 2)
CONTEXTS = [*some_texts(100, 100, 90), "w1"]
CHOICES = [f" {text}" for text in some_texts(1, 1, 2, 11, 11, 38, seed=1)]


def scorer(family="llama", **arguments):
    from hf_quant_cache.evaluation.harness import QuantizedCacheLM

    return QuantizedCacheLM(tiny_model(family), tokenizer=tiny_tokenizer(), **arguments)


def stock(**arguments):
    from lm_eval.models.huggingface import HFLM

    return HFLM(tiny_model(), tokenizer=tiny_tokenizer(), **arguments)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def choices(lm, contexts=CONTEXTS, continuations=CHOICES):
    scores = lm.loglikelihood(requests(*((context, text) for context in contexts for text in continuations)), True)
    return torch.tensor(scores, dtype=torch.float64)


@torch.no_grad()
def decoded(model, config, context, continuation):
    """The log-probability, with one token a step from the context's last on."""
    encode, cache = tiny_tokenizer().encode, CompressedTensorsCache(config)
    *prompt, last = encode(context)
    targets = encode(continuation)
    steps = [prompt, *([token] for token in (last, *targets[:-1]))]
    logits = [model(torch.tensor([ids]), **{CACHE_ARGUMENT: cache}).logits[0, -1] for ids in steps][1:]
    assert cache.stats().fused_calls == 2 * len(targets)
    return sum(row.log_softmax(-1)[target].item() for row, target in zip(logits, targets, strict=True))


@pytest.mark.parametrize(
    ("family", "config", "continuations"),
    [("llama", STATIC, CHOICES), ("gemma3_text", STATIC, CHOICES), ("llama", Config.dynamic("int4"), CHOICES[:3])],
    ids=["static", "sliding", "int4"],
)
def test_choices_score_as_in_decoding_from_their_first_token_on(family, config, continuations):
    lm = scorer(family, cache_config=config, batch_size=2)
    expected = [decoded(lm.model, lm.cache_config, context, text) for context in CONTEXTS[:3] for text in continuations]
    assert choices(lm, CONTEXTS[:3], continuations)[:, 0].tolist() == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("arguments", [{}, {"max_length": 64, "batch_size": 3}], ids=["whole", "cut and batched"])
def test_int8_is_close_to_lm_evals_own_scores_and_int4_is_further(arguments):
    texts = requests(*((text,) for text in some_texts(200, 150)))
    models = stock(**arguments), scorer(**arguments), scorer(cache_dtype="int4", **arguments)
    plain, int8, int4 = (choices(lm) for lm in models)
    assert int8[:, 1].equal(plain[:, 1])
    first_tokens = slice(0, 3 * len(CHOICES), len(CHOICES))
    for rows in (slice(None), first_tokens):
        assert 1e-5 < (int8 - plain)[rows, 0].abs().max() < min(0.03, (int4 - plain)[rows, 0].abs().max() / 4)
    plain, int8, int4 = (torch.tensor(lm.loglikelihood_rolling(texts, True)) for lm in models)
    assert 0 < (int8 - plain).abs().max() < min(0.05, (int4 - plain).abs().max() / 4)


@pytest.mark.parametrize("kind", ["LongRoPE", "Jamba", "prefix tuning"])
def test_models_whose_steps_need_care_score_as_in_one_pass(kind):
    from lm_eval.models.huggingface import HFLM

    from hf_quant_cache.evaluation.harness import QuantizedCacheLM

    model, text = built(kind), IDS[0].tolist()
    asked = [(None, text[:100], text[100:stop]) for stop in (105, 140)]  # On both sides of LongRoPE's limit.
    ours, plain = (
        [score for score, _ in lm(model, tokenizer=tiny_tokenizer(), max_length=200)._loglikelihood_tokens(asked, True)]
        for lm in (QuantizedCacheLM, HFLM)
    )
    assert ours == pytest.approx(plain, abs=0.13)


def test_stored_results_serve_only_their_own_format_and_model(tmp_path):
    from lm_eval.api.model import CachingLM

    def stored(lm):
        return CachingLM(lm, str(tmp_path / "results")).loglikelihood(requests((CONTEXTS[0], CHOICES[3])))[0][0]

    int8, edited = scorer(), scorer()
    edited.model.lm_head.weight.data[5] += 1
    assert len({stored(lm) for lm in (scorer(), scorer(cache_dtype="int4"), edited)}) == 3
    int8._loglikelihood_tokens = None
    assert stored(int8) == stored(scorer())


def test_the_baseline_of_a_checkpoint_with_a_kv_scheme_is_unquantized(capsys, tmp_path, monkeypatch):
    from lm_eval.api import registry

    Config("int4", [[1.0]] * 2, [[1.0]] * 2).save_pretrained(tmp_path / "scaled", saved_model(tmp_path / "model"))
    classes = []
    monkeypatch.setattr("lm_eval.__main__.cli_evaluate", lambda: classes.append(registry.get_model("hf")))
    output_of(capsys, "lm-eval", "--model", "hf")
    ours, theirs = (lm(str(tmp_path / "scaled"), device="cpu") for lm in (*classes, registry.get_model("hf")))
    expected = choices(stock(), CONTEXTS[:1])
    assert (
        (choices(ours, CONTEXTS[:1]) - expected).abs().max()
        < 1e-4
        < (choices(theirs, CONTEXTS[:1]) - expected).abs().max()
    )


def test_generation_runs_on_the_cache_and_its_answer_counts_as_greedy():
    lm, caches = scorer(cache_config=STATIC), []
    lm.model.register_forward_hook(lambda _, __, output: caches.append(output[CACHE_ARGUMENT]))
    [answer] = lm.generate_until(requests((CONTEXTS[0], {"until": ["never"], "max_gen_toks": 3})), True)
    assert caches[-1].config.key_scales == STATIC.key_scales and caches[-1].stats().fused_calls == 2 * 2
    assert choices(lm, CONTEXTS[:1], [f" {answer}", f" {answer} café café"])[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cache_dtype": "int5"}, "Choose one of: int8"),
        ({"cache_dtype": None}, "--model hf"),
        ({"cache_dtype": "int4", "cache_config": "scales"}, "not both"),
        ({"family": "t5"}, "decoder-only"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        scorer(**arguments)


def test_the_command_scores_local_tasks(capsys, tmp_path, monkeypatch):
    import datasets
    import lm_eval.tasks

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Its thousands of own tasks take long to index.
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))
    rows = [{"text": text, "choices": [choice.strip() for choice in CHOICES[:3]], "label": 0} for text in CONTEXTS[:2]]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path / "datasets")}
    tasks = {
        "pick": {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices"}
        | {"doc_to_target": "label", "metric_list": [{"metric": "acc"}]},
        "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        | {"metric_list": [{"metric": "word_perplexity"}]},
    }
    for name, task in tasks.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task))
    STATIC.save_pretrained(tmp_path / "scales")
    model, argv = f"pretrained={saved_model(tmp_path / 'model')},cache_config={tmp_path / 'scales'}", list(sys.argv)
    flags = "--tasks", "pick,read", "--include_path", tmp_path, "--device", "cpu", "--output_path", tmp_path / "out"
    table = output_of(capsys, "lm-eval", "--model_args", model, *flags, "--log_samples")
    assert "hf-quant-cache" in table and "word_perplexity" in table and sys.argv == argv

    [results], [samples] = (list(tmp_path.glob(f"out/*/{name}_*")) for name in ("results", "samples_pick"))
    assert json.loads(results.read_text())["config"]["kv_cache"] == "static int8"
    scores = [float(score) for score, _ in json.loads(samples.read_text().splitlines()[0])["filtered_resps"]]
    assert scores == pytest.approx([decoded(tiny_model(), STATIC, CONTEXTS[0], text) for text in CHOICES[:3]], abs=5e-4)


def test_the_entry_point_names_the_registered_model():
    from lm_eval.api.registry import get_model

    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    name, target = map(str.strip, setup["options.entry_points"]["lm_eval.models"].split("="))
    assert EntryPoint(name, target, "lm_eval.models").load() is get_model("hf-quant-cache") is get_model(name)


def test_a_missing_extra_ends_in_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.__main__", None)
    assert "pip install 'hf-quant-cache[lm-eval]'" in error_of(capsys, "lm-eval", "--tasks", "any")
