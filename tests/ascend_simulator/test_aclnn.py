"""The simulated operator library, against NumPy and torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cann_abi import CHANNELS_FIRST, ND, Cann, CannError

TYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.fixture
def cann():
    return Cann()


def random_view(rng, shape, dtype=np.float32, scramble=True):
    """Small integers, whose sums are exact in float32; in any order of axes, and with gaps."""
    order = rng.permutation(len(shape)) if scramble else np.arange(len(shape))
    margin = int(scramble and rng.random() < 0.3)
    storage = rng.integers(-3, 4, [shape[axis] + margin for axis in order]).astype(dtype)
    return storage[(slice(margin, None),) * len(shape)].transpose(np.argsort(order))


def nans(shape, dtype=np.float32):
    return np.full(shape, np.nan, dtype)


def assert_rounds_to(actual, exact):
    expected = np.asarray(exact).astype(actual.dtype)
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("seed", range(40))
def test_matmul_of_any_shape_strides_and_type(cann, seed):
    rng = np.random.default_rng(seed)
    m, n, k = map(int, rng.choice([1, 2, 5, 16, 29, 64, 131, 333], 3))
    batch = [int(size) for size in rng.integers(1, 4, seed % 3)]
    dtype = TYPES[rng.integers(3)]
    lhs = random_view(rng, [*batch, m, k], dtype)
    rhs = random_view(rng, [*(size if rng.random() < 0.7 else 1 for size in batch), k, n], dtype)
    out = cann.tensor(random_view(rng, [*batch, m, n], dtype if seed % 2 else np.float32))
    operator = "aclnnBatchMatMul" if len(batch) == 1 else "aclnnMatmul"
    cann.run(operator, cann.tensor(lhs), cann.tensor(rhs), out, 0)
    assert_rounds_to(out.read(), lhs.astype(float) @ rhs.astype(float))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("size", [(7, 33, 5), (301, 260, 530), (3, 4, 0)], ids=str)
def test_addmm_broadcasts_its_bias(cann, size, seed):
    rng = np.random.default_rng(seed)
    (m, n, k), dtype = size, TYPES[seed % 3]
    bias = random_view(rng, [(n,), (m, 1), (m, n), (1,)][seed % 4], dtype)
    lhs, rhs = random_view(rng, (m, k), dtype), random_view(rng, (k, n), dtype)
    out, one = cann.tensor(random_view(rng, (m, n), dtype)), cann.scalar(1)
    cann.run("aclnnAddmm", *map(cann.tensor, (bias, lhs, rhs)), one, one, out, 0)
    assert_rounds_to(out.read(), lhs.astype(float) @ rhs.astype(float) + bias.astype(float))


@pytest.mark.parametrize(("math_type", "expected"), [(0, 1 + 2**-11 + 2**-13), (1, 1 + 2**-11)])
def test_hf32_keeps_eleven_bits(cann, math_type, expected):
    lhs, rhs = np.float32([[1 + 2**-11 + 2**-13]]), np.float32([[1]])
    out = cann.tensor(nans((1, 1)))
    cann.run("aclnnMatmul", cann.tensor(lhs), cann.tensor(rhs), out, math_type)
    assert out.read().item() == expected


def convolve(cann, x, w, y, bias=None, stride=None, padding=None, dilation=None, groups=1):
    ones = [1] * (x.view.ndim - 2)
    window = map(cann.ints, (stride or ones, padding or [0] * len(ones), dilation or ones))
    cann.run("aclnnConvolution", x, w, bias, *window, False, None, groups, y, 0)


@pytest.mark.parametrize("seed", range(60))
def test_convolution_and_its_gradients(cann, seed):
    rng = np.random.default_rng(seed)
    rank, dtype = 1 + seed % 3, TYPES[rng.integers(3)]
    groups = int(rng.choice([1, 1, 2, 5]))
    inputs, outputs = rng.choice([1, 3, 8, 19], 2)
    kernel, stride, dilation = (rng.integers(1, high, rank).tolist() for high in (5, 4, 3))
    stride = stride if seed % 4 < 2 else [1] * rank
    low = rng.integers(0, np.add(kernel, seed % 5 == 0)).tolist()
    high = rng.integers(0, kernel).tolist() if rank == 2 else low
    spatial = np.multiply(kernel, dilation) + rng.integers(0, [150, 20, 6][rank - 1], rank)
    x = random_view(rng, (rng.integers(1, 4), groups * inputs, *spatial), dtype)
    w = random_view(rng, (groups * outputs, inputs, *kernel), dtype)
    bias = random_view(rng, w.shape[:1], dtype) if seed % 2 else None

    tx, tw = (torch.tensor(a.astype(float), requires_grad=True) for a in (x, w))
    sides = list(zip(low, high, strict=True))
    padded = torch.nn.functional.pad(tx, [side for pair in sides[::-1] for side in pair])
    tb = None if bias is None else torch.tensor(bias.astype(float))
    ty = getattr(torch, f"conv{rank}d")(padded, tw, tb, stride, 0, dilation, groups)
    dy = random_view(rng, ty.shape, dtype)
    ty.backward(torch.tensor(dy.astype(float)))

    def tensor(view):
        return cann.tensor(view, CHANNELS_FIRST[rank + 2])

    padding = [side for pair in sides for side in pair] if rank == 2 else low
    y, dx, dw = (tensor(nans(a.shape, dtype)) for a in (dy, x, w))
    b = None if bias is None else cann.tensor(bias)
    convolve(cann, tensor(x), tensor(w), y, b, stride, padding, dilation, groups)
    cann.run(
        "aclnnConvolutionBackward",
        *(tensor(dy), tensor(x), tensor(w), None, *map(cann.ints, (stride, padding, dilation))),
        *(False, cann.ints([0] * rank), groups, cann.bools([True, True, False]), 0, dx, dw, None),
    )
    for actual, expected in (y, ty.detach()), (dx, tx.grad), (dw, tw.grad):
        assert_rounds_to(actual.read(), expected)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(1, 2, 5), (3, 2, 2), (1, 3, 5)], {}, r"must have shape \[1, 3, 4\]"),
        ([(1, 2, 5), (3, 2, 2), (1, 3, 516)], {"padding": [256]}, "padding must be from 0 to 255"),
        ([(1, 2, 5), (3, 2, 2), (1, 3, 2)], {"padding": [-1]}, "padding must be from 0"),
        ([(1, 2, 5), (3, 2, 2), (1, 3, 4)], {"groups": 2}, "2 groups do not fit"),
        ([(1, 2, 5), (3, 2, 6), (1, 3, 1)], {}, "window of 6 exceeds"),
        ([(1,) * 5] * 3, {"stride": [1, 64, 1]}, "stride must be from 1 to 63"),
        ([(1,) * 5] * 3, {"padding": [0] * 6}, "6 values for 3 axes"),
        ([(1, 1, 1)] * 3, {"format": ND}, "NCL, NCHW or NCDHW"),
    ],
)
def test_convolution_keeps_to_the_documented_limits(cann, shapes, options, message):
    options = dict(options)
    format = options.pop("format", CHANNELS_FIRST[len(shapes[0])])
    with pytest.raises(CannError, match=f"161002.*{message}"):
        convolve(cann, *(cann.tensor(nans(shape), format) for shape in shapes), **options)


@pytest.mark.parametrize(
    ("operator", "arrays", "message"),
    [
        ("aclnnMatmul", [nans((2, 3)), nans((4, 2)), nans((2, 2))], "do not multiply"),
        ("aclnnBatchMatMul", [nans((2, 2))] * 3, "rank must be from 3 to 3"),
        ("aclnnMatmul", [nans((2, 1, 1)), nans((3, 1, 1)), nans((2, 1, 1))], "does not broadcast"),
        ("aclnnMatmul", [nans((1, 1), TYPES[2]), nans((1, 1)), nans((1, 1))], "does not mix"),
        ("aclnnMatmul", [nans((2, 2))] * 2 + [np.broadcast_to(nans(2), (2, 2))], "share an addr"),
        ("aclnnMatmul", [nans((2, 2))[::-1]] * 3, "stride of -2"),
    ],
)
def test_matmul_refuses_what_a_card_would(cann, operator, arrays, message):
    with pytest.raises(CannError, match=message):
        cann.run(operator, *map(cann.tensor, arrays), 0)


class Doubling:
    """A prepared 16-bit product with twice the identity."""

    def __init__(self, cann):
        self.cann = cann
        self.lhs = cann.tensor(np.ones((4, 4), np.float16))
        self.rhs = cann.tensor(2 * np.eye(4, dtype=np.float16))
        self.out = cann.tensor(nans((4, 4), np.float16))
        self.phase_two = cann.prepare("aclnnMatmul", self.lhs, self.rhs, self.out, 0)
        self.executor = self.phase_two[-1]

    def run(self):
        self.cann.aclnnMatmul(*self.phase_two, self.cann.stream)


def test_phase_two_destroys_the_executor(cann):
    product = Doubling(cann)
    product.run()
    with pytest.raises(CannError, match="executor was destroyed"):
        product.run()


def test_a_repeatable_executor_uses_the_addresses_that_it_had_when_submitted(cann):
    product = Doubling(cann)
    cann.aclSetAclOpExecutorRepeatable(product.executor)
    outputs = [cann.malloc(32) for _ in range(3)]
    for value, address in enumerate(outputs):
        source = cann.upload(np.full(16, value, np.float16))
        cann.aclSetInputTensorAddr(product.executor, 0, product.lhs, source)
        cann.aclSetOutputTensorAddr(product.executor, 0, product.out, address)
        product.run()
    cann.aclDestroyAclOpExecutor(product.executor)
    cann.synchronize()
    assert [set(cann.download(a, 16, np.float16)) for a in outputs] == [{0}, {2}, {4}]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (lambda product: product.cann.malloc(64) + 16, "not aligned to 32"),
        (lambda product: product.cann.malloc(30), "takes 32 bytes, but .* ends after 30"),
        (lambda product: product.out.address, "overlaps the left matrix"),
        (lambda product: product.phase_two[0], "overlaps the workspace"),
    ],
)
def test_a_bad_address_is_refused(cann, address, message):
    product = Doubling(cann)
    cann.aclSetAclOpExecutorRepeatable(product.executor)
    cann.aclSetInputTensorAddr(product.executor, 0, product.lhs, address(product))
    with pytest.raises(CannError, match=message):
        product.run()


def test_an_executor_needs_its_tensors_and_its_workspace(cann):
    product = Doubling(cann)
    cann.aclSetAclOpExecutorRepeatable(product.executor)
    with pytest.raises(CannError, match="workspace must have"):
        cann.aclnnMatmul(None, 0, product.executor, cann.stream)
    cann.aclDestroyTensor(product.rhs)
    with pytest.raises(CannError, match="right matrix was destroyed"):
        product.run()


def test_an_executor_that_was_refused_reuse_still_runs_once(cann):
    product = Doubling(cann)
    cann.inject("executor_reuse")
    with pytest.raises(CannError, match="561000"):
        cann.aclSetAclOpExecutorRepeatable(product.executor)
    product.run()
    cann.synchronize()
    assert (product.out.read() == 2).all()
