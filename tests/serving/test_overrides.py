"""A method that transformers renames would leave our override unused, and nothing would raise."""

import inspect
import pkgutil
from importlib import import_module

import pytest

from .serve import needs_batching

pytestmark = needs_batching

_GENERATE = "generate(request_id inputs generation_kwargs stream)"
# Each method with the first parameters that it has in transformers. A constructor counts only if we call the parent's.
OVERRIDES = {
    "serving.allocator:QuantizedAllocator": """_compute_blocks_needed(allocated_blocks past_length query_length)
        register_cache_tensor(bytes_per_sector non_trash_bytes cache_tensor pool)
        mark_complete_blocks(request_id token_ids)""",
    "serving.manager:ServedModel": """
        init_continuous_batching(generation_config continuous_batching_config workload_hints)""",
    "serving.server_manager:ServerManager": """
        __init__(model generation_config continuous_batching_config workload_hints)
        add_request(input_ids request_id max_new_tokens streaming record_timestamps eos_token_id)
        warmup() start() stop() pause(release_memory) switch_to_cb_friendly_attn(model auto_switch_to_flash)
        _run_generation_loop() _get_batch_processor() _run_probe_and_infer_num_sectors(cached_tensor_meta)
        _build_cache_and_batch_processor(cached_tensor_meta continuous_batching_config)""",
    "serving.memory:SectorPool": """__init__(num_sectors num_allocators num_reserved_sectors)
        allocate_sector(index) try_to_free_sectors()""",
    "serving.paged_cache:QuantizedPagedCache": """
        __init__(config continuous_batching_config device cached_tensor_meta dtype)
        _create_allocator(continuous_batching_config attn_type index) can_hold_request(num_tokens) release_memory()
        fill_block_table(request_id past_length query_length block_table)
        extend_read_and_write_indices(request_id past_length query_length read_index write_index)
        free_blocks(request_id no_cache) free_all_requests(clear_ledgers) prepare_fork_request(src_state)
        perform_cache_copy(copy_src_and_dst) mark_complete_blocks(state complete_blocks)
        update(key_states value_states layer_idx kwargs)""",
    "serving.processor:Processor": """_update_tp_group_state() _handle_request_error(error state) update_batch()
        __init__(cache config generation_config continuous_batching_config logit_processor input_queue cancel_queue
            output_router background_thread_status model_device model_dtype scheduler distributed_helper)""",
    "serving.runner:Runner": """__init__(logit_processor cb_config inputs_and_outputs cache do_sample return_logprobs)
        compute_batch(model batch_data) _forward_process_and_sample(model batch_data) _sample(scores output_ids)
        _measure_batch_activations(model) _capture_graph(forward_fn)""",
    "serving.sampling:AnswerPenalties": "__call__(input_ids scores)",
    "serving.sampling:LogprobProbe": "__call__(input_ids scores)",
    "serving.scheduler:ReusingScheduler": """__init__(cache) schedule_batch(token_budget cache_budget)
        finish_request(request_id) clear_cancelled_requests() _get_waiting_candidates() _infer_request_tokens(state)""",
    "cli.server:_GenerationState": "context_length(config)",
    "cli.server:_QuantizedServe": "run(socket engine_connection)",
    "cli.server.answer:Choice": "__init__(tokenizer queue response_parser)",
    "cli.server.app:Models": "__init__(loader generation_state) get_engine(model) list_models(cache_dir)",
    **{f"cli.server.handlers:{name}": "" for name in ("Chat", "Completions", "Responses")},
    "cli.server.loader:QuantizingLoader": "load_model_and_processor()",
    "cli.server.sequential:SequentialRunner": f"__init__(model) {_GENERATE}",
    "cli.server.batching:BatchingRunner": f"""__init__(model) {_GENERATE} cancel(request_id)
        _start_continuous_batching(model) _collect_output(output ids tokens finished)""",
}


def is_theirs(each):
    return each.__module__.startswith("transformers.")


def subclasses_in(package):
    """Those of transformers' classes, but for bases of ours."""
    names = [package, *(each.name for each in pkgutil.iter_modules(import_module(package).__path__, f"{package}."))]
    classes = {each for name in names for _, each in inspect.getmembers(import_module(name), inspect.isclass)}
    own = {each for each in classes if each.__module__ in names and not each.__subclasses__()}
    return {f"{each.__module__}:{each.__name__}" for each in own if any(map(is_theirs, each.__mro__))}


@pytest.mark.parametrize("package", ["serving", "cli.server"])
def test_each_overridden_method_is_still_in_its_parent_with_its_parameters(package):
    if package == "cli.server":
        pytest.importorskip("uvicorn")
    table = {f"hf_quant_cache.{name}": methods for name, methods in OVERRIDES.items() if name.startswith(package)}
    assert table.keys() == subclasses_in(f"hf_quant_cache.{package}")
    for name, methods in table.items():
        bases = pkgutil.resolve_name(name).__mro__[:-1]
        theirs = {key: value for base in reversed(bases) if is_theirs(base) for key, value in vars(base).items()}
        ours = {key for base in bases if not is_theirs(base) for key, value in vars(base).items() if callable(value)}
        listed = dict(method.strip().split("(") for method in methods.split(")")[:-1])
        assert listed.keys() - {"__init__"} == ours & theirs.keys() - {"__init__"}, name
        for method, parameters in listed.items():
            actual = [each for each in inspect.signature(theirs[method]).parameters if each != "self"]
            assert actual[: len(parameters.split())] == parameters.split(), f"{name}.{method}"
