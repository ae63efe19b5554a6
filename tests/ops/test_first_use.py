"""Each variant of a Triton kernel is checked on first use. Here Triton's interpreter plays the GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_quant_cache import CompressedTensorsCache, ops
from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.formats import INT4
from hf_quant_cache.ops import backends, first_use, plan, self_check
from hf_quant_cache.ops.arguments import NO_WINDOW

from ..serving.serve import needs_batching
from .cases import Case, assert_rows_close, exact_attention, expected_states, offset
from .test_attend import attend, check, make_query
from .test_latent_and_chosen import latent_query

launch = pytest.importorskip("hf_quant_cache.ops.triton.launch", exc_type=ImportError)
on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)
CASE = Case("fp8", batch=1, heads=1, tokens=40, key_width=32, value_width=32)


@pytest.fixture
def gpu(backend, monkeypatch):
    """It records what is launched in checks and in use, and calls `fault` after each launch."""
    monkeypatch.delenv(first_use.BACKEND_VARIABLE)
    monkeypatch.setattr(backends, "_best_backend", lambda device_type: "triton")
    for name, empty in (("_verdicts", {}), ("_failed", set()), ("_warned", set())):
        monkeypatch.setattr(first_use, name, empty)
    for name in ("HISTORY", "DECODE_HISTORY", "LONG_STEP_HISTORY"):
        monkeypatch.setattr(self_check, name, 50)
    gpu, run = SimpleNamespace(checked=[], used=[], fault=lambda *_: None), launch.Launcher.__call__

    def recorded(self, grid, stream, tuples, numbers):
        run(self, grid, stream, tuples, numbers)
        gpu.fault(self, tuples)
        (gpu.checked if first_use.is_checking.get() else gpu.used).append(
            (self, launch.specialisation(self.device, tuples))
        )

    monkeypatch.setattr(launch.Launcher, "__call__", recorded)
    plan._lasting.cache_clear()
    yield gpu
    plan._lasting.cache_clear()


def has_mask(launcher):
    return getattr(launcher.facts[-1], "has_mask", False)


@pytest.fixture(autouse=True)
def not_on_a_gpu():
    if torch.cuda.is_available():
        pytest.skip("a GPU's launches go past the recorder; see test_triton_on_gpu.py")


@on_triton
@pytest.mark.filterwarnings("error:hf_quant_cache")
def test_every_kernel_that_runs_has_had_one_check(backend, gpu):
    case = replace(CASE, code="int4", padding=0, batch=2, key_width=24)
    store, context, _ = case.filled(backend)
    query = make_query(case, steps=3)
    new, floats = [side[:, :, -3:] for side in case.states()], torch.zeros(1, 3, 3, 40, dtype=torch.float16)
    moving = context._replace(length=torch.tensor([40, 40]), shifts=torch.zeros(2, dtype=torch.int32))
    chosen = torch.arange(9, dtype=torch.int32).repeat(2, 1, 1, 1)
    calls = [
        lambda: attend(backend, store, context, query[:, :, :1], [side[:, :, -1:] for side in new]),
        lambda: attend(backend, store, moving, offset(query), new, mask=floats, softcap=9.0, sinks=torch.ones(3)),
        lambda: attend(backend, store, context, query.half(), own=new, causal_window=9, return_lse=True),
        lambda: attend(backend, store, context, latent_query(case, 2, 1), is_latent=True, chosen=chosen),
        lambda: ops.read(store, moving, (False, True)),
    ]
    for call in calls:
        with torch.inference_mode(), torch.autocast("cpu"):
            call()
    checks, state = len(gpu.checked), torch.get_rng_state()
    calls[0]()
    assert set(gpu.used) == set(gpu.checked) and len(set(gpu.used)) == 7
    assert len(gpu.checked) == checks and torch.equal(torch.get_rng_state(), state)


def gives_wrong_output(launcher, tuples):
    if has_mask(launcher):
        tuples[5].mul_(1.03)


def never_launches(launcher, tuples):
    if has_mask(launcher):
        raise RuntimeError("invalid argument")


def launches_only_in_its_check(launcher, tuples):
    if not first_use.is_checking.get():
        never_launches(launcher, tuples)


@on_triton
@pytest.mark.parametrize("fault", [gives_wrong_output, never_launches, launches_only_in_its_check])
def test_a_variant_that_fails_gets_one_warning_and_the_dequantizing_route(backend, gpu, fault):
    states, query, mask = CASE.states(), make_query(CASE), torch.arange(40).view(1, 1, 1, 40) > 5
    store, context, schemes = CASE.empty(backend, states)
    ops.write(store, context._replace(length=39), *(side[:, :, :39] for side in states))
    gpu.fault, history = fault, expected_states(store, context, states, schemes)
    with pytest.warns(UserWarning, match="attention failed.*doctor.*(differs|invalid argument)") as caught:
        outputs = [
            attend(backend, store, context, query, [side[:, :, 39:] for side in states], mask=mask) for _ in "12"
        ]
    for output in outputs:
        assert_rows_close(output, exact_attention(query, *history, mask), backend)
    assert len(caught) == 1 and backends.backend_in_use(store) == "reference"
    check(backend, store, context, history, query)
    assert gpu.used[-1][0].function.__name__ == "attention_kernel"  # The others go on.


@on_triton
def test_with_no_kernel_at_all_a_cache_and_a_pool_work(backend, gpu, monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    gpu.fault = lambda *_: compile_module_from_src(f"// {tmp_path}", "launcher")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    cache, pool, states = (
        CompressedTensorsCache(Config.dynamic("fp8")),
        ops.PagePool(1, 16, 1, 32, dtype=torch.float32),
        torch.randn(1, 1, 9, 32),
    )
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([9])
    with pytest.warns(UserWarning, match="C compiler"):
        cache.update(states, states, 0)
        assert torch.allclose(cache.layers[0].keys, states, atol=0.2)
        pool.append(states[0].transpose(0, 1), states[0].transpose(0, 1), torch.arange(9))
        # As in continuous batching, the columns are only a bound.
        context = ops.Context(table, lengths, NO_WINDOW, 0, NO_WINDOW - 1)
        output = ops.attend(pool._store, context, torch.zeros(1, 1, 1, 32), ops.Scoring(1.0))
    assert torch.allclose(output, states.mean(2), atol=0.02)
    assert cache.stats().backend == pool.backend == "reference" and not gpu.used


@on_triton
@pytest.mark.parametrize("obstacle", ["memory", "captured"])
def test_a_check_that_cannot_run_leaves_no_verdict(backend, gpu, monkeypatch, obstacle):
    def runs_out(launcher, tuples):
        if has_mask(launcher):
            raise torch.OutOfMemoryError

    store, context, history = CASE.filled(backend)
    step = backend, store, context, history, make_query(CASE), torch.ones(1, 1, 1, 40, dtype=torch.bool)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=obstacle):
        patch.setattr(*((gpu, "fault", runs_out) if obstacle == "memory" else (first_use, "is_capturing", bool)))
        check(*step)
    assert not any(has_mask(launcher) for launcher, _ in gpu.used)
    check(*step)
    assert has_mask(gpu.used[-1][0]) and backends.backend_in_use(store) == "triton"


class NoUploads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("is_centred", [False, True])
def test_what_takes_a_kernels_place_can_be_captured_in_a_graph(is_centred):
    """A tensor on the meta device has no contents, so whatever would wait for them raises."""
    layout, device = self_check.sample_layout(INT4, is_centred, 2, 32), torch.device("meta")
    store, context = self_check.empty_sequences(layout, "reference", device, 70, batch=2)
    states = torch.empty(2, 2, 3, 32, dtype=layout.dtype, device=device)
    with NoUploads():
        output = ops.attend(store, context, states, ops.Scoring(0.1, causal_window=9), (states, states))
        if not is_centred:
            ops.scatter(store, torch.arange(2, device=device), states[:, :, 0], states[:, :, 0])
    assert output.shape == (2, 3, 2, 32)


@needs_batching
@pytest.mark.parametrize("backend_after_a_run", ["triton", "reference"])
def test_continuous_batching_captures_no_step_whose_kernel_has_failed(monkeypatch, backend_after_a_run):
    from hf_quant_cache.serving.runner import ModelRunner, Runner

    runner, runs = object.__new__(Runner), []
    runner.cache, runner.use_cuda_graph_decode = SimpleNamespace(backend=backend_after_a_run), True
    monkeypatch.setattr(ModelRunner, "_capture_graph", lambda _, run, stream: (run("warm-up"), run("capture")))
    runner._capture_graph(runs.append, None)
    assert ("capture" in runs) == runner.use_cuda_graph_decode == (backend_after_a_run == "triton")
