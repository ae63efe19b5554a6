"""`generate` on a kept cache goes on from what the prompt shares with it, and answers as a new cache would."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from hf_quant_cache import CompressedTensorsCache
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache._compat import CACHE_ARGUMENT

from ..families import FAMILIES, IMAGE_TOKEN, make_attention_matter, prompts, tiny_model
from ..generation import TOLERANCE, generate, logit_error, route_of, step_logits
from .test_handover import with_a_prefix
from .test_identity import with_adapters

TEXT, OTHER = prompts(batch=2, length=300)["input_ids"].split(1)


def filled(model, ids=TEXT[:, :200], max_cache_len=None, **inputs):
    cache = CompressedTensorsCache(Config.dynamic(model_config=model.config), max_cache_len)
    model(ids, **inputs, **{CACHE_ARGUMENT: cache})
    return cache


def tokens_read(model, cache, inputs, tolerance=TOLERANCE, **options):
    """In the first step, once the answer has been compared with that of transformers' own, empty cache."""
    inputs = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs)} if torch.is_tensor(inputs) else inputs
    options |= {"steps": 3, "prefix_allowed_tokens_fn": lambda _, ids: [7, 8 + len(ids) % 50]}
    counts = []
    with model.get_decoder().register_forward_hook(lambda _, __, output: counts.append(output[0].shape[1])):
        ours = generate(model, inputs, cache=cache, **options)
    assert logit_error(step_logits(ours), step_logits(generate(model, inputs, None, **options))) < tolerance
    assert route_of(cache) == "fused"
    return counts[0]


def changed_at(position, length=230):
    return torch.cat([TEXT[:, :position], OTHER[:, position:length]], 1)


@pytest.mark.parametrize("max_cache_len", [None, 256])
@pytest.mark.parametrize(
    ("family", "prompt", "read"),
    [
        ("Llama", TEXT[:, :230], 30),
        ("Llama", changed_at(130), 100),
        ("Llama", changed_at(0), 230),
        ("Llama", TEXT[:, :200], 1),
        ("Llama", TEXT[:, :120], 1),
        ("Gemma 3", changed_at(150), 80),
        ("Qwen 3.5", TEXT[:, :230], 30),
        ("Qwen 3.5", TEXT[:, :200], 200),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
def test_only_what_differs_is_read(family, prompt, read, max_cache_len):
    model = tiny_model(family)
    cache = filled(model, max_cache_len=max_cache_len)
    assert tokens_read(model, cache, prompt) == read
    assert cache.get_seq_length(1) == prompt.shape[1] + 2


def test_a_change_that_has_left_the_window_starts_over():
    model = tiny_model("Gemma 3")
    assert tokens_read(model, filled(model, TEXT), changed_at(10)) == 230


@pytest.mark.parametrize("max_cache_len", [None, 256])
def test_a_padded_chat_goes_on_through_a_file(max_cache_len, tmp_path):
    model, inputs = tiny_model(), prompts(batch=2, padding=30)
    cache = CompressedTensorsCache("int8", max_cache_len)
    ids = torch.cat([generate(model, inputs, cache=cache, steps=5).sequences, OTHER[:, :20].repeat(2, 1)], 1)
    cache.save(tmp_path / "cache")
    inputs = {"input_ids": ids, "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 25), value=1)}
    assert tokens_read(model, CompressedTensorsCache.load(tmp_path / "cache"), inputs) == 21
    inputs["attention_mask"][1, 50] = 0
    assert tokens_read(model, cache, inputs) == ids.shape[1] - 50


def test_other_positions_or_a_mask_of_the_callers_own_are_another_history():
    model = tiny_model()
    for inputs in ({"position_ids": torch.arange(200)[None] * 2}, {"attention_mask": torch.zeros(1, 1, 200, 200)}):
        assert tokens_read(model, filled(model, **inputs), TEXT[:, :230]) >= 229


@pytest.mark.parametrize("prompt", [TEXT[:, :230], TEXT[:, :200], changed_at(130)], ids=["longer", "same", "changed"])
@pytest.mark.parametrize("drafts", ["lookup", "model"])
def test_drafts_go_on_from_it(drafts, prompt):
    model = tiny_model()
    options = {"prompt_lookup_num_tokens": 3} if drafts == "lookup" else {"assistant_model": tiny_model(seed=1)}
    cache = filled(model)
    assert tokens_read(model, cache, prompt, **options) < 110
    assert cache.get_seq_length() == prompt.shape[1] + 2


@pytest.mark.parametrize("family", ["Llama", "Falcon-H1"])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True, "num_return_sequences": 3}], ids=str)
def test_beams_and_samples_go_on_from_a_fork(family, options):
    model = tiny_model(family)
    assert tokens_read(model, filled(model).fork(), TEXT[:, :230], **options) == 30


def test_each_row_takes_the_sequence_that_suits_it():
    model = tiny_model()
    cache = filled(model, torch.cat([OTHER, OTHER, TEXT])[:, :200])
    assert tokens_read(model, cache, torch.cat([TEXT, OTHER])[:, :230]) == 30


def test_a_live_cache_is_read_again_after_the_model_has_changed():
    model = with_adapters(tiny_model(), "one", "two")
    cache = filled(model)
    model.set_adapter("two")
    assert tokens_read(model.get_base_model(), cache, TEXT[:, :230]) == 230


def test_beams_keep_an_adapter_for_each_row():
    model = with_adapters(tiny_model(), "one", "two")
    ask = prompts(batch=2) | {"adapter_names": ["one", "two"], "num_beams": 2, "max_new_tokens": 2}
    assert model.generate(**ask, cache_config=Config.dynamic()).tolist() == model.generate(**ask).tolist()


def test_only_new_tokens_need_a_mask_for_all():
    model = tiny_model()
    cache, expected = filled(model), model(TEXT[:, :230]).logits[:, -1:]
    with pytest.raises(ValueError, match="covers 220 tokens, but the cache holds 200 and 30 are new"):
        generate(model, {"input_ids": TEXT[:, 200:230], "attention_mask": torch.ones(1, 220)}, cache=cache)
    output = generate(
        model, {"input_ids": TEXT[:, 200:230], "attention_mask": torch.ones(1, 230)}, cache=cache, steps=1
    )
    assert logit_error(step_logits(output), expected) < TOLERANCE


def test_a_history_from_update_alone_is_taken_on_trust_unless_the_prompt_is_shorter():
    model, cache = tiny_model(), CompressedTensorsCache("int8")
    for index, layer in enumerate(model(TEXT[:, :200])[CACHE_ARGUMENT].layers):
        cache.update(layer.keys, layer.values, index)
    with pytest.raises(ValueError, match="does not know which"):
        generate(model, {"input_ids": TEXT[:, :100]}, cache=cache)
    assert tokens_read(model, cache, TEXT[:, :230]) == 30


def test_embeddings_are_compared_too():
    model = tiny_model()
    embed = model.get_input_embeddings()
    for history in ({"ids": None, "inputs_embeds": embed(TEXT[:, :200])}, {}):
        assert tokens_read(model, filled(model, **history), {"inputs_embeds": embed(changed_at(130))}) == 100
    cache = filled(model, None, inputs_embeds=embed(TEXT[:, :200]))
    with pytest.raises(ValueError, match="Token 130 of the cache came as an embedding"):
        generate(model, {"input_ids": changed_at(130)}, cache=cache)
    assert tokens_read(model, cache, TEXT[:, :230]) == 30


def test_another_source_text_is_another_history():
    model = tiny_model("T5")
    first = generate(model, {"input_ids": TEXT}, steps=40)
    for source, read in ((TEXT, 1), (OTHER, 41)):
        inputs = {"input_ids": source, "decoder_input_ids": first.sequences}
        assert tokens_read(model, first[CACHE_ARGUMENT], inputs) == read


def test_virtual_tokens_are_not_taken_for_the_prompts():
    model, cache = with_a_prefix("Llama"), CompressedTensorsCache("int8")
    ask = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    model.generate(input_ids=TEXT[:, :100], **ask, **{CACHE_ARGUMENT: cache})
    ours, stock = (model.generate(input_ids=TEXT, **ask, **more) for more in ({CACHE_ARGUMENT: cache}, {}))
    assert logit_error(step_logits(ours), step_logits(stock)) < TOLERANCE
    assert tokens_read(model.get_base_model(), cache, TEXT) == 300


class TestImages:
    def start(self):
        model, inputs, cache = tiny_model("LLaVA"), prompts("LLaVA"), CompressedTensorsCache("int8")
        ids = torch.cat([generate(model, inputs, cache=cache, steps=3).sequences, TEXT[:, :20]], 1)
        return model, cache, {"input_ids": ids, "pixel_values": inputs["pixel_values"]}

    def test_the_same_one_is_not_read_again_and_another_is(self):
        model, cache, inputs = self.start()
        assert tokens_read(model, cache, inputs) == 21
        assert tokens_read(model, cache, inputs | {"pixel_values": -inputs["pixel_values"]}) == 35

    def test_a_second_one_may_follow(self):
        model, cache, inputs = self.start()
        inputs["input_ids"][:, -8:-4] = IMAGE_TOKEN
        both = torch.cat([inputs["pixel_values"], -inputs["pixel_values"]])
        assert tokens_read(model, cache, inputs | {"pixel_values": both}) == 35

    def test_one_that_must_be_read_again_must_be_given(self):
        model, cache, inputs = self.start()
        inputs["input_ids"][0, 5] += 1
        with pytest.raises(ValueError, match="images"):
            generate(model, {"input_ids": inputs["input_ids"]}, cache=cache)
        assert cache.get_seq_length() == 98

    @pytest.mark.parametrize("how", ["generate", "beams", "forward"])
    def test_the_positions_that_one_saves_stay_with_the_cache(self, how, tmp_path):
        text = FAMILIES["Qwen 2"][1] | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "embed_dim": 32, "hidden_size": 64}
        tokens = {"image_token_id": IMAGE_TOKEN, "video_token_id": 1, "vision_start_token_id": 1}
        config = AutoConfig.for_model("qwen2_vl", text_config=text, vision_config=vision, **tokens)
        torch.manual_seed(0)
        model = make_attention_matter(AutoModelForImageTextToText.from_config(config))
        ids = TEXT[:, :130].index_fill(1, torch.arange(5, 69), IMAGE_TOKEN)
        image = {"pixel_values": torch.randn(256, 24), "image_grid_thw": torch.tensor([[1, 16, 16]])}
        marks = (ids == IMAGE_TOKEN).int()
        expected = model(ids, mm_token_type_ids=marks, **image).logits[:, -1:]
        filled(model, ids[:, :100], mm_token_type_ids=marks[:, :100], **image).save(tmp_path / "cache")
        generate(model, {"input_ids": OTHER}, steps=1)  # This leaves its own shift in the model.
        cache = CompressedTensorsCache.load(tmp_path / "cache")
        if how == "forward":
            logits = model(ids[:, 100:], **{CACHE_ARGUMENT: cache}).logits[:, -1:]
        else:
            output = generate(model, {"input_ids": ids}, cache=cache, steps=1, num_beams=1 + (how == "beams"))
            logits = output.logits[0][:1, None]
        assert logit_error(logits, expected) < TOLERANCE and route_of(cache) == "fused"
