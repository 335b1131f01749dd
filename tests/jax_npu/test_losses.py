"""Every loss but CTC against torch: values, gradients and second derivatives."""

import dataclasses
import functools
import inspect
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_oracle import F, Samples, assert_close, assert_like_torch, run_on, to_torch, torch

from jax_npu import losses

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")  # torch, on kl_div.

s = Samples()
normal, uniform, classes, signs = s.normal, s.uniform, s.classes, s.signs


class Case(NamedTuple):
    name: str
    args: tuple
    wrt: tuple
    options: dict

    def call(self, module, *values, **overrides):
        """Array options come after the operands in `values`, so that they are traced too."""
        operands = len(self.args) - len(array_options(self.options))
        traced = dict(zip(array_options(self.options), values[operands:], strict=True))
        return getattr(module, self.name)(*values[:operands], **self.options | traced | overrides)

    def check(self, *reductions, **how):
        def results(module):
            return lambda *xs: [self.call(module, *xs, reduction=r) for r in reductions]

        assert_like_torch(results(losses), results(F), self.args, self.wrt, **how)

    def astype(self, dtype):
        args = (x.astype(dtype) if x.dtype.kind == "f" else x for x in self.args)
        return self._replace(args=tuple(args))


def array_options(options):
    return {name: x for name, x in options.items() if isinstance(x, np.ndarray)}


def case(name, *args, wrt=(0,), **options):
    return Case(name, (*args, *array_options(options).values()), wrt, options)


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda c: "-".join([c.name, *c.options]))


LABEL_LISTS = np.int32([[3, 0, -1, 1], [2, 2, -1, 0], [-1, 1, 2, 3], [3, 2, 1, 0]])
SOME_IGNORED = np.int32([1, -100, 4, 1])
BASIC = [
    case("l1_loss", *normal(2, 4, 5), wrt=(0, 1)),
    case("mse_loss", *normal(2, 4, 5), wrt=(0, 1)),
    case("smooth_l1_loss", *normal(2, 4, 5), wrt=(0, 1), beta=0.5),
    case("huber_loss", *normal(2, 4, 5), wrt=(0, 1), delta=0.7),
    case("poisson_nll_loss", normal(4, 5), uniform(4, 5, high=4), wrt=(0, 1), full=True),
    case("gaussian_nll_loss", *normal(2, 4, 5), uniform(4), wrt=(0, 1, 2), full=True),
    case("nll_loss", s.log_probs(4, 5), SOME_IGNORED),
    case("cross_entropy", normal(4, 5), SOME_IGNORED),
    case("kl_div", s.log_probs(4, 5), uniform(4, 5), wrt=(0, 1)),
    case("binary_cross_entropy", *uniform(2, 4, 5), wrt=(0, 1)),
    case("binary_cross_entropy_with_logits", normal(4, 5), uniform(4, 5), wrt=(0, 1)),
    case("multilabel_soft_margin_loss", normal(4, 5), uniform(4, 5), wrt=(0, 1)),
    case("soft_margin_loss", *normal(2, 4, 5)),
    case("margin_ranking_loss", *normal(3, 4), wrt=(0, 1, 2), margin=0.5),
    case("hinge_embedding_loss", normal(4, 5), classes(4, 5, low=-1, count=3), margin=0.2),
    case(
        "cosine_embedding_loss", *normal(2, 4, 5), np.int32([1, -1, 3, -1]), wrt=(0, 1), margin=-0.5
    ),
    case("multi_margin_loss", normal(4, 5), classes(4, count=5)),
    case("multilabel_margin_loss", normal(4, 4), LABEL_LISTS),
    case("triplet_margin_loss", *normal(3, 4, 5), wrt=(0, 1, 2)),
    case("triplet_margin_with_distance_loss", *normal(3, 4, 5), wrt=(0, 1, 2), swap=True),
]
BY_NAME = {c.name: c for c in BASIC}
ONLY_FIRST_ORDER_IN_TORCH = ("multi_margin_loss", "multilabel_margin_loss")

OPTIONS = [
    *(
        case(name, *normal(2, 4, 5), weight=uniform(4, 5), wrt=(0, 1, 2))
        for name in ("l1_loss", "mse_loss", "huber_loss")
    ),
    case("poisson_nll_loss", *uniform(2, 4, 5), wrt=(0, 1), log_input=False, eps=0.1),
    case("gaussian_nll_loss", *normal(2, 4, 5), uniform(1, 5), wrt=(0, 1, 2), eps=0.5),
    case("gaussian_nll_loss", *normal(2, 4, 5), var=0.3),
    case(
        "nll_loss", normal(2, 5, 3, 4), classes(2, 3, 4, count=5), weight=uniform(5), ignore_index=2
    ),
    case("nll_loss", normal(5), np.array(3, np.int32)),
    case("cross_entropy", normal(5), np.array(3, np.int32), weight=uniform(5)),
    case("cross_entropy", normal(2, 5, 3), classes(2, 3, count=5), ignore_index=2),
    case("cross_entropy", normal(4, 5), SOME_IGNORED, weight=uniform(5), label_smoothing=0.2),
    case(
        "cross_entropy",
        normal(4, 5, 2),
        uniform(4, 5, 2),
        wrt=(0, 1, 2),
        weight=uniform(5),
        label_smoothing=0.2,
    ),
    case("kl_div", s.log_probs(4, 5), s.log_probs(4, 5), wrt=(0, 1), log_target=True),
    case("binary_cross_entropy", *uniform(2, 4, 5), weight=uniform(5)),
    case(
        "binary_cross_entropy_with_logits",
        normal(4, 5),
        uniform(4, 5),
        wrt=(0, 1),
        weight=uniform(4, 1),
        pos_weight=uniform(5, high=4),
    ),
    case("multilabel_soft_margin_loss", normal(5), uniform(5), wrt=(0, 1, 2), weight=uniform(5)),
    case("cosine_embedding_loss", *normal(2, 5), np.array(1, np.int32), wrt=(0, 1)),
    case("cosine_embedding_loss", normal(4, 5), normal(1, 5), signs(4), wrt=(0, 1)),
    case(
        "multi_margin_loss", normal(4, 5), classes(4, count=5), p=2, margin=0.5, weight=uniform(5)
    ),
    case("multi_margin_loss", normal(5), np.array(3, np.int32)),
    case("multilabel_margin_loss", normal(4), LABEL_LISTS[0]),
    case("triplet_margin_loss", *normal(3, 4, 5), wrt=(0, 1, 2), p=1, margin=2.0),
    case("triplet_margin_loss", *normal(3, 2, 4, 5), wrt=(0, 1, 2), p=3, swap=True, eps=0.01),
    case(
        "triplet_margin_with_distance_loss",
        *normal(3, 4, 5),
        wrt=(0, 1, 2),
        distance_function=lambda x, y: ((x - y) ** 2).sum(-1),
    ),
]

BITS = np.float32([0, 1, 0, 1])
SATURATED = np.float32([-300, -95, 0, 0, 95, 300])
EDGES = [
    case("l1_loss", BITS, BITS, wrt=(0, 1)),
    case("smooth_l1_loss", BITS, BITS[::-1] * BITS[0], beta=0.0),
    case("margin_ranking_loss", BITS, BITS, signs(4), wrt=(0, 1)),
    case("hinge_embedding_loss", BITS, np.float32([1, -1, -1, 1])),
    case("multi_margin_loss", BITS, np.array(1, np.int32)),
    case("multilabel_margin_loss", BITS, np.int32([1, -1, 0, 0])),
    case("binary_cross_entropy", BITS, np.float32([0, 1, 1, 0])),
    case(
        "binary_cross_entropy_with_logits",
        SATURATED,
        np.float32([1, 0, 1, 0, 1, 0]),
        pos_weight=uniform(6),
    ),
    case("cosine_embedding_loss", 0 * BITS[None], BITS[None], np.float32([1]), wrt=(0, 1)),
    case("triplet_margin_loss", BITS, BITS, BITS + 0.25, wrt=(0, 1, 2), eps=0.0),
    case("triplet_margin_loss", BITS, 0 * BITS, BITS + 0.25, wrt=(0, 1), p=np.inf, eps=0.0),
    case("kl_div", normal(4), np.float32([0, 1, -1, 0])),
    case("cross_entropy", np.float32([[1e4, -np.inf, 1e4 - 1]]), np.int32([2])),
    case("cross_entropy", normal(3, 5), np.int32([-100] * 3)),
    case("nll_loss", normal(3, 5), np.int32([-100] * 3)),
    case("cross_entropy", normal(0, 5), classes(0, count=5)),
]


@each(BASIC)
def test_values_and_derivatives(case):
    case.check("none", order=1 if case.name in ONLY_FIRST_ORDER_IN_TORCH else 2)


@each(OPTIONS + EDGES)
def test_options_and_edges(case):
    has_own_mean = "weight" in case.options or case.name in ("nll_loss", "cross_entropy")
    case.check("none", *["mean"] * has_own_mean)


@each(BASIC)
def test_mean_in_half_precision(case):
    """The losses take turns with the two types and the two platforms."""
    turn = list(BY_NAME).index(case.name)
    dtype, platform = (np.float16, jnp.bfloat16)[turn % 2], ("cpu", "npu", "cpu")[turn % 3]
    case.astype(dtype).check("mean", platform=platform)


INF = np.inf
FORBIDDEN = np.float32([[-INF, 1, 2], [-INF, 0.5, -1]])
ENDS, WEIGHTS = np.float32([-INF, 1, INF]), np.float32([0, 2, 0])
CANCELLED = [
    case("cross_entropy", FORBIDDEN, np.int32([1, 2]), label_smoothing=np.zeros((), "f")),
    case("cross_entropy", FORBIDDEN, np.int32([1, 2]), weight=BITS[:3], label_smoothing=0.2),
    case("cross_entropy", FORBIDDEN, np.int32([0, 1]), weight=BITS[:3]),
    case("cross_entropy", FORBIDDEN, np.int32([-100, 1]), weight=uniform(3)),
    case("cross_entropy", FORBIDDEN, np.float32([[0, 0.5, 0.5], [0, 0, 1]])),
    case("cross_entropy", FORBIDDEN, uniform(2, 3), weight=BITS[:3], label_smoothing=0.2),
    case("nll_loss", FORBIDDEN, np.int32([0, 1]), weight=BITS[:3]),
    case("multi_margin_loss", FORBIDDEN, np.int32([0, 1]), weight=BITS[:3], p=2),
    *(case(x, ENDS, BITS[:3], weight=WEIGHTS) for x in ("l1_loss", "mse_loss", "huber_loss")),
    case("binary_cross_entropy_with_logits", ENDS, np.float32([0, 0.3, 1])),
    case("binary_cross_entropy_with_logits", ENDS, uniform(3), weight=WEIGHTS),
    case("binary_cross_entropy_with_logits", normal(3), WEIGHTS / 2, pos_weight=abs(ENDS)),
    case("multilabel_soft_margin_loss", ENDS, np.float32([0, 0, 1])),
    case("soft_margin_loss", ENDS, BITS[:3]),
    case("margin_ranking_loss", ENDS, BITS[:3], np.float32([0, 1, 1]), margin=0.5),
    case("poisson_nll_loss", ENDS[:2], BITS[:2]),
    case("triplet_margin_loss", BITS[:3], 2 * BITS[:3], ENDS),
]


@each(CANCELLED)
def test_a_factor_of_zero_cancels_an_infinity(case):
    """torch gives NaN for many of these. The limit is what it gives for a large number."""
    finite = [to_torch(np.clip(x, -1e4, 1e4).astype(x.dtype)) for x in case.args]
    want = case.call(F, finite[0].requires_grad_(), *finite[1:], reduction="sum")
    want.backward()
    floats = [i for i, x in enumerate(case.args) if x.dtype.kind == "f"]
    step = jax.value_and_grad(lambda *xs: case.call(losses, *xs, reduction="sum"), floats)
    value, gradients = run_on("npu" if case is CANCELLED[0] else "cpu", step, *case.args)
    assert_close(value, want)
    assert_close(gradients[0], finite[0].grad)
    assert not any(np.isnan(x).any() for x in gradients)


def test_zero_cancels_no_nan_and_no_infinity_that_has_weight():
    x = np.float32([np.nan, INF, INF])
    errors = losses.mse_loss(x, 0 * BITS[:3], weight=BITS[[0, 0, 1]], reduction="none")
    np.testing.assert_array_equal(errors, [np.nan, 0, INF])
    smoothed = jax.jit(lambda s: losses.cross_entropy(FORBIDDEN, [0, 1], label_smoothing=s))
    assert smoothed(0.1) == smoothed(1.0) == INF


def test_a_rate_of_zero_explains_a_count_of_zero():
    step = jax.value_and_grad(lambda x: losses.poisson_nll_loss(x, 0.0, log_input=False, eps=0))
    assert step(0.0) == (0, 1)


@pytest.mark.parametrize(
    ("name", "option"),
    [("huber_loss", "delta"), ("smooth_l1_loss", "beta"), ("poisson_nll_loss", "eps")],
)
def test_the_gradient_in_an_option_is_its_finite_difference(name, option):
    x, y = uniform(2, 40, high=2)
    fixed = {"log_input": False} if option == "eps" else {}

    def total(module, x, y, value):
        return getattr(module, name)(x, y, **{option: value}, **fixed)

    above, below = (total(F, to_torch(x), to_torch(y), 0.5 + h) for h in (1e-6, -1e-6))
    assert_close(jax.grad(total, 3)(losses, x, y, 0.5), (above - below) / 2e-6)


def test_float16_mean_is_accumulated_in_float32():
    logits = np.float16(8 * normal(4, 8, 2048))
    case("cross_entropy", logits, classes(4, 2048, count=8)).check("mean", tolerance=5e-3)


def test_batchmean():
    BY_NAME["kl_div"].check("batchmean")


def test_soft_margin_does_not_overflow():
    value, slope = jax.value_and_grad(losses.soft_margin_loss)(-200.0, 1.0)
    assert (value, slope) == (200, -1)


@pytest.mark.parametrize("name", ["nll_loss", "cross_entropy", "multi_margin_loss"])
@pytest.mark.parametrize("weight", [None, uniform(3)], ids=["plain", "weighted"])
def test_class_out_of_range_gives_nan(name, weight):
    def total(x):
        each = getattr(losses, name)(x, np.int32([0, 3, -1]), weight=weight, reduction="none")
        return each.sum(), each

    gradient, values = jax.grad(total, has_aux=True)(normal(3, 3))
    assert np.isnan(values).tolist() == np.isnan(gradient).any(1).tolist() == [False, True, True]


def test_label_out_of_range_gives_nan():
    labels = np.int32([[0, -1, 9], [3, -1, 0], [-2, -1, 0]])
    values = losses.multilabel_margin_loss(normal(3, 3), labels, reduction="none")
    assert np.isnan(values).tolist() == [False, True, True]


def test_vmap_of_grad():
    def per_row(module, gradient):
        return lambda c, *row: gradient(
            lambda x: c.call(module, x[None], *(y[None] for y in row[1:]), reduction="sum")
        )(row[0])

    ours = per_row(losses, jax.grad)
    results = run_on("cpu", lambda: [jax.vmap(functools.partial(ours, c))(*c.args) for c in BASIC])
    for c, got in zip(BASIC, results, strict=True):
        x, *rest = map(to_torch, c.args)
        c.call(F, x.requires_grad_(), *rest, reduction="sum").backward()
        assert_close(got, x.grad)


@each(BASIC)
def test_backward_pass_saves_only_the_arguments(case):
    x, *rest = args = case.astype(np.float16).args
    saved = jax.eval_shape(
        lambda x, *rest: jax.vjp(lambda x: case.call(losses, x, *rest), x)[1], x, *rest
    )
    saved_bytes = sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(saved))
    assert saved_bytes <= sum(y.nbytes for y in args)


def test_numeric_options_may_be_traced():
    def ours(x, y, delta):
        return losses.huber_loss(x, y, delta=delta)

    x, y = normal(2, 6)
    assert_close(jax.jit(ours)(x, y, 0.3), F.huber_loss(to_torch(x), to_torch(y), delta=0.3))


FUNCTIONS = [name for name in losses.__all__ if name.islower()]
CLASSES = [name for name in losses.__all__ if not name.islower()]


def assert_same_parameters(ours, theirs):
    """The two deprecated arguments are left out, and no position shifts as a result."""
    for name in theirs.keys() - {"size_average", "reduce"}:
        assert ours[name].default == theirs[name].default, name
    positional = [name for name, p in theirs.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    shared = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert shared[: len(positional)] == positional[: len(shared)]


@pytest.mark.parametrize("name", FUNCTIONS + CLASSES)
def test_signature(name):
    theirs = getattr(F if name in FUNCTIONS else torch.nn, name)
    assert_same_parameters(
        *(inspect.signature(f).parameters for f in (getattr(losses, name), theirs))
    )


def test_configured_losses_work_under_jit():
    weight, x, target = uniform(5), normal(4, 5), SOME_IGNORED
    criterion = losses.CrossEntropyLoss(weight, reduction="sum", label_smoothing=0.1)
    theirs = torch.nn.CrossEntropyLoss(to_torch(weight), reduction="sum", label_smoothing=0.1)
    want = theirs(to_torch(x), to_torch(target))
    assert_close(jax.jit(criterion)(x, target), want)
    assert_close(jax.jit(lambda criterion: criterion(x, target=target))(criterion), want)
    assert repr(losses.L1Loss()) == "L1Loss(reduction='mean', weight=None)"
    with pytest.raises(TypeError, match=r"L1Loss.*size_average"):
        losses.L1Loss(size_average=False)


@each(BASIC)
def test_unknown_reduction(case):
    with pytest.raises(ValueError, match="reduction"):
        case.call(losses, *case.args, reduction="average")


X, INDEX = normal(4, 5), classes(4, count=5)


@pytest.mark.parametrize(
    ("error", "named", "case"),
    [
        (TypeError, "input", case("l1_loss", INDEX, INDEX)),
        (TypeError, "target", case("mse_loss", X, X.astype(np.complex64))),
        (TypeError, "target", case("mse_loss", X, "five")),
        (ValueError, "target", case("mse_loss", X, X.T)),
        (ValueError, "weight", case("l1_loss", X, X, weight=X[0])),
        (ValueError, "beta", case("smooth_l1_loss", X, X, beta=-1)),
        (ValueError, "delta", case("huber_loss", X, X, delta=0)),
        (ValueError, "var", case("gaussian_nll_loss", X, X, X[0])),
        (ValueError, "var", case("gaussian_nll_loss", X, X, var=-1.0)),
        (TypeError, "full", case("poisson_nll_loss", X, X, full=np.array(True))),
        (TypeError, "target", case("nll_loss", X, X[:, 0])),
        (ValueError, "target", case("nll_loss", X, INDEX[:3])),
        (ValueError, "weight", case("cross_entropy", X, INDEX, weight=X[:, 0])),
        (ValueError, "label_smoothing", case("cross_entropy", X, INDEX, label_smoothing=2)),
        (ValueError, "ignore_index", case("cross_entropy", X, X, ignore_index=1)),
        (TypeError, "ignore_index", case("cross_entropy", X, INDEX, ignore_index=1.0)),
        (ValueError, "target", case("binary_cross_entropy", X, X[0])),
        (
            ValueError,
            "pos_weight",
            case("binary_cross_entropy_with_logits", X[0], X[0], pos_weight=X),
        ),
        (ValueError, "input2", case("margin_ranking_loss", X, X[0], X)),
        (ValueError, "target", case("cosine_embedding_loss", X, X, X[0])),
        (ValueError, "p ", case("multi_margin_loss", X, INDEX, p=3)),
        (ValueError, "target", case("multilabel_margin_loss", X, INDEX)),
        (ValueError, "margin", case("triplet_margin_loss", X, X, X, margin=0)),
        (
            TypeError,
            "distance_function",
            case("triplet_margin_with_distance_loss", X, X, X, distance_function=2),
        ),
    ],
)
def test_bad_arguments_are_named(error, named, case):
    with pytest.raises(error, match=named):
        case.call(losses, *case.args)


def test_accidental_broadcast_warns():
    with pytest.warns(UserWarning, match="same shape"):
        jax.eval_shape(losses.mse_loss, X[:, :1], X[:, 0])


@each(BASIC)
def test_export_with_a_symbolic_batch(case):
    def function(*xs):
        return jax.value_and_grad(lambda *xs: case.call(losses, *xs))(*xs)

    (batch,) = jax.export.symbolic_shape("batch")
    types = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in case.args]
    exported = jax.export.export(jax.jit(function), platforms=["cpu"])(*types)
    fewer = [x[:3] for x in case.args]
    jax.tree.map(assert_close, exported.call(*fewer), function(*fewer))


def test_export_of_the_mean_over_a_symbolic_batch():
    x, y = uniform(2, 3, 5)
    types = [jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5"), x.dtype)] * 2
    divergence = jax.jit(functools.partial(losses.kl_div, reduction="batchmean"))
    assert_close(jax.export.export(divergence)(*types).call(x, y), (y * (np.log(y) - x)).sum() / 3)


@pytest.mark.parametrize(
    "label",
    [
        np.int64([2**32]),
        np.int64([1 - 2**32]),
        np.uint64([2**63]),
        np.uint32([2**32 - 100]),
        [2**32],
    ],
)
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss", "multi_margin_loss"])
def test_a_huge_label_does_not_wrap_around(name, label):
    assert np.isnan(getattr(losses, name)(np.ones((1, 5), np.float32), label, reduction="sum"))


def test_other_huge_integers_do_not_wrap_around():
    scores = np.ones((1, 2), np.float32)
    assert np.isnan(losses.cross_entropy(scores[0], 2**32))
    assert np.isnan(losses.multilabel_margin_loss(scores, np.int64([[2**32, -1]])))
    assert np.isnan(losses.ctc_loss(np.zeros((3, 1, 2)), np.int64([[2**32 + 1]]), [3], [1]))
    assert losses.l1_loss(np.zeros(1, np.float32), np.int64([2**32])) == 2.0**32


def test_arguments_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Distance:
        scale: float

        def __call__(self, a, b):
            return self.scale * abs(a - b).sum(-1)

    zeros = jnp.zeros((2, 2))
    assert losses.mse_loss(([1.0, 2.0], [3.0, 4.0]), zeros) == 7.5
    assert losses.mse_loss((jnp.ones(2), np.ones(2)), zeros) == 1
    distance = Distance(1)
    triplet = losses.TripletMarginWithDistanceLoss(distance_function=distance)
    assert triplet(zeros, zeros + 1, zeros) == 3
    distance.scale = 2
    assert triplet(zeros, zeros + 1, zeros) == 5


@pytest.mark.parametrize("lengths", [[1, 2], [3, 3]])
def test_concatenated_ctc_targets_must_be_as_long_as_their_lengths(lengths):
    with pytest.raises(ValueError, match=f"add up to {sum(lengths)}, but targets has 5"):
        losses.ctc_loss(np.zeros((6, 2, 4), np.float32), [1, 2, 3, 1, 2], [6, 6], lengths)
