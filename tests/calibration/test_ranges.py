import itertools

import pytest
import torch

from hf_quant_cache.calibration.histogram import Histogram
from hf_quant_cache.calibration.ranges import least_error, min_max
from hf_quant_cache.formats import CODE_TYPES, E4M3, INT8, decode, encode

every_format = pytest.mark.parametrize(
    ("code_type", "symmetric"), list(itertools.product(CODE_TYPES.values(), [True, False])), ids=str
)


def normal(count=200_000):
    return torch.randn(1, count, generator=torch.Generator().manual_seed(0))


def histogram_of(rows):
    histogram = Histogram(len(rows), rows.device)
    histogram.add(rows)
    return histogram


def squared_error(rows, fitted, code_type):
    scale, zero = (torch.as_tensor(numbers).reshape(-1, 1) for numbers in fitted)
    return (decode(encode(rows, scale, zero, code_type), scale, zero) - rows).square().mean(1)


@every_format
def test_min_max_just_covers_each_head(code_type, symmetric):
    values = normal(1000)
    rows = torch.cat([values * 0.01, values * 300 + 200, values.abs(), -values.abs()])
    scale, zero = min_max(histogram_of(rows), code_type, symmetric)
    scaled = rows / scale[:, None] + zero[:, None]
    reach = torch.maximum(scaled.amax(1) / code_type.highest, scaled.amin(1) / code_type.lowest)
    assert ((reach > 0.97) & (reach <= 1 + 1e-6)).all()
    assert torch.equal(scale.bfloat16().float(), scale)
    assert torch.equal(zero.to(code_type.dtype).float(), zero)
    assert zero.any() != symmetric


@every_format
@pytest.mark.parametrize("method", [min_max, least_error])
def test_a_head_of_zeros_gets_a_scale_that_float16_can_hold(code_type, symmetric, method):
    scale, zero = method(histogram_of(torch.zeros(1, 8)), code_type, symmetric)
    assert scale.half() > 0 and zero.isfinite()


def test_zero_points_halve_the_step_for_one_sided_values():
    histogram = histogram_of(normal().abs())
    assert min_max(histogram, INT8, False)[0] / min_max(histogram, INT8, True)[0] == pytest.approx(0.5, abs=0.01)


def test_least_error_is_as_good_as_a_search_over_the_values_themselves():
    rows = normal()
    rows[0, 0] = 7
    histogram = histogram_of(rows)
    error = squared_error(rows, least_error(histogram, INT8, True), INT8)
    best = min(squared_error(rows, (top / 127, 0.0), INT8) for top in torch.linspace(3, 7, 41))
    assert error < 1.03 * best
    assert error < 0.9 * squared_error(rows, min_max(histogram, INT8, True), INT8)


def test_least_error_lays_the_fp8_grid_on_a_frequent_value():
    rows = torch.cat([torch.full((1, 1000), 9.65), torch.full((1, 1), 10.0)], dim=1)
    histogram = histogram_of(rows)
    errors = [squared_error(rows, method(histogram, E4M3, True), E4M3) for method in (least_error, min_max)]
    assert errors[0] < 0.05 * errors[1]
