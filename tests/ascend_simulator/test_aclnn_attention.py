"""The simulated library's attention and its gradient, against NumPy in float64."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from cann_abi import Cann, CannError
from fused_operators import TRIANGLE, Attention, to_layout

TOLERANCES = {np.float32: 1e-5, np.float16: 2e-3, ml_dtypes.bfloat16: 2e-2}


@pytest.fixture
def cann():
    return Cann()


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def attention(queries=5, keys=7, heads=4, key_heads=2, size=16, dtype=np.float32, **options):
    query = normal(2, heads, queries, size, dtype=dtype)
    key = -normal(2, key_heads, keys, size, dtype=dtype)
    return Attention(query, key, normal(2, key_heads, keys, size // 2, dtype=dtype), **options)


def expected(case, visible, dy):
    """The output and the three gradients. A row that sees nothing gives 0."""
    group = case.query.shape[1] // case.key.shape[1]
    q, dy = case.query.astype(float), dy.astype(float)
    k, v = (x.astype(float).repeat(group, 1) for x in (case.key, case.value))
    bias = 0 if case.bias is None else case.bias.astype(float)
    scores = case.scale * q @ k.mT + bias * (1 if case.bias_order == 0 else case.scale)
    weights = np.exp(scores) * visible
    p = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    dp = dy @ v.mT
    ds = case.scale * p * (dp - (p * dp).sum(-1, keepdims=True))
    dk, dv = (x.reshape(2, -1, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ dy))
    return p @ v, ds @ k, dk, dv


def check(cann, case, visible=True):
    dy = normal(*case.out_shape, dtype=case.query.dtype)
    results = case.forward(cann)
    actual = results[2], *case.backward(cann, dy, *results)
    for tensor, exact in zip(actual, expected(case, visible, dy), strict=True):
        error = TOLERANCES[dy.dtype.type] * np.abs(exact).max()
        np.testing.assert_allclose(
            tensor.read().astype(float), to_layout(exact, case.layout), 0, error
        )


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", ["BSND", "BNSD", "BSH", "SBH"])
def test_every_layout_and_type_over_several_tiles(cann, layout, dtype):
    check(cann, attention(131, 521, size=20, dtype=dtype, layout=layout))


@pytest.mark.parametrize(("queries", "keys"), [(700, 700), (130, 650), (300, 140)])
@pytest.mark.parametrize("mode", [0, 2, 3, 4])
def test_causal_and_band_modes(cann, mode, queries, keys):
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (mode >= 3)
    visible = ahead <= 0 if mode in (2, 3) else (ahead >= -37) & (ahead <= 5)
    mask = TRIANGLE if mode else ~visible
    check(cann, attention(queries, keys, 2, 1, mask=mask, mode=mode, before=37, after=5), visible)


def test_without_a_mask_the_mode_is_ignored(cann):
    check(cann, attention(mode=2))


@pytest.mark.parametrize("shape", [(5, 600), (1, 1, 5, 600), (2, 1, 5, 600), (2, 4, 5, 600)])
def test_a_mask_excludes(cann, shape):
    mask = normal(*shape) > 0
    mask[..., 1, :550] = True  # Nothing is visible in this row's first tile.
    check(cann, attention(keys=600, mask=mask, mode=1, before=0, after=0), ~mask)


@pytest.mark.parametrize("order", [None, 0, 1])
@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 4, 5, 7), (2, 4, 1, 7)])
def test_the_bias_is_scaled_unless_told_otherwise(cann, shape, order):
    bias = normal(*shape[::-1], dtype=np.float16).T
    check(cann, attention(dtype=np.float16, bias=bias, bias_order=order))


def test_a_wholly_masked_row_is_poisoned_unless_repaired(cann):
    mask = np.zeros((5, 7), bool)
    mask[3] = True
    check(cann, attention(mask=mask, inner_precise=2), ~mask)
    out = attention(mask=mask).forward(cann)[2].read()
    assert np.isnan(out).any((0, 2, 3)).tolist() == [False, False, False, True, False]


def test_the_statistics_are_each_rows_maximum_and_sum(cann):
    case = attention(keys=600, key_heads=4)
    scores = case.scale * case.query.astype(float) @ case.key.astype(float).mT
    largest = scores.max(-1, keepdims=True)
    sums = np.exp(scores - largest).sum(-1, keepdims=True)
    for tensor, exact in zip(case.forward(cann), (largest, sums), strict=False):
        np.testing.assert_allclose(tensor.read(), exact.repeat(8, -1), 1e-5)


def test_there_is_no_gradient_for_the_bias(cann):
    case = attention(bias=normal(2, 4, 5, 7))
    gradient = cann.tensor(case.bias)
    case.backward(cann, normal(*case.out_shape), *case.forward(cann), gradient)
    assert np.isnan(gradient.read()).all()


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(heads=257, key_heads=1), "headNum must be from 1 to 256"),
        (attention(key_heads=3), "multiple of the key's 3"),
        (attention(size=770), "head size must be from 1 to 768"),
        (attention(size=514, bias_order=1), "head size must be from 1 to 512"),
        (attention(keys=0), "key's length must be from 1"),
        (dataclasses.replace(attention(), value=normal(2, 2, 7, 32)), "value's head size"),
        (dataclasses.replace(attention(), value=normal(2, 2, 8, 8)), "the value must have"),
        (attention(layout="NBSD"), "layout must be"),
        (attention(bias_order=0), "without a bias, pseType must be 1"),
        (attention(bias=normal(2, 1, 5, 7)), "bias must have shape"),
        (attention(bias=normal(2, 4, 5, 7, dtype=np.float16)), "query's type"),
        (attention(mask=np.zeros((1, 4, 5, 7), bool)), "mask must have shape"),
        (attention(mask=normal(5, 7)), "mask cannot have data type"),
        (attention(mask=np.zeros((5, 7), bool), mode=2), r"\[2048, 2048\]"),
        (attention(mask=TRIANGLE, mode=4, before=-2, after=1), "leave no scores"),
        (attention(mask=TRIANGLE.T, mode=2), "1 above its diagonal"),
        (attention(mask=np.zeros((5, 7), bool), after=0), "outside preTokens and nextTokens"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_the_documents_forbid_is_refused(cann, case, message):
    with pytest.raises(CannError, match=message):
        case.forward(cann)


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "keys", "is_misread"),
    [
        ("mask", bool, 2, 65_537, True),
        ("mask", bool, 2, 65_535, False),
        ("mask", bool, 2, 65_568, False),
        ("bias", np.float16, 2, 32_769, True),
        ("bias", np.float32, 2, 16_385, True),
        ("bias", np.float32, 2, 16_392, False),
        ("bias", np.float32, 1, 16_385, False),
    ],
)
def test_long_rows_that_a_card_would_misread_are_refused(cann, name, dtype, rows, keys, is_misread):
    kind = np.float32 if dtype is bool else dtype
    operands = [np.ones((1, 1, length, 16), kind) for length in (2, keys, keys)]
    case = Attention(*operands, **{name: np.zeros((1, 1, rows, keys), dtype)})
    if is_misread:
        with pytest.raises(CannError, match=f"the {name} would be misread"):
            case.forward(cann)
    else:
        np.testing.assert_allclose(case.forward(cann)[2].read(), 1, 1e-3)


def test_the_gradient_refuses_a_band_whose_limits_overflow(cann):
    case = attention(mask=TRIANGLE, mode=4, before=2**31 - 1, after=1)
    results = case.forward(cann)
    with pytest.raises(CannError, match="overflows 32 bits"):
        case.backward(cann, normal(*case.out_shape), *results)
