"""The custom calls, the losses and SyncBatchNorm on four devices."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch_oracle import F, Samples, assert_close, to_torch, torch

import jax_npu
from jax_npu import losses
from tests.jax_npu import explicit_sharding

ROWS = P("data")


def four_devices(platform, axis_type=AxisType.Auto):
    return Mesh(np.array(jax.devices(platform)[:4]), ("data",), axis_types=(axis_type,))


def place(mesh, args, specs):
    return [
        jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)
    ]


def cdist_in_torch(x1, x2):
    return torch.cdist(x1, x2, compute_mode="donot_use_mm_for_euclid_dist")


def ctc(module, log_softmax):
    return lambda x, *rest: module.ctc_loss(log_softmax(x, -1), *rest, reduction="none")


def cross_entropy(module):
    return functools.partial(module.cross_entropy, reduction="none", label_smoothing=0.1)


s = Samples()
# Ours, torch's, the arguments, and how they are sharded.
OPERATIONS = {
    "cdist-batch": (jax_npu.cdist, cdist_in_torch, s.normal(2, 8, 5, 3), [ROWS, ROWS]),
    "cdist-rows": (jax_npu.cdist, cdist_in_torch, s.normal(2, 8, 3), [ROWS, P()]),
    "cdist-shared": (
        jax_npu.cdist,
        cdist_in_torch,
        (s.normal(8, 5, 3), s.normal(4, 3)),
        [ROWS, P()],
    ),
    "ctc": (
        ctc(losses, jax.nn.log_softmax),
        ctc(F, F.log_softmax),
        (
            s.normal(9, 8, 5),
            s.classes(8, 3, low=1, count=5),
            s.classes(8, low=6, count=10),
            s.classes(8, count=4),
        ),
        [P(None, "data"), ROWS, ROWS, ROWS],
    ),
    "cross_entropy": (
        cross_entropy(losses),
        cross_entropy(F),
        (s.normal(8, 5), s.classes(8, count=5), s.uniform(5)),
        [ROWS, ROWS, P()],
    ),
}


@pytest.mark.parametrize(
    ("platform", "mode", "name"),
    [
        *itertools.product(["npu"], ["auto", "explicit", "shard_map"], OPERATIONS),
        *itertools.product(["cpu"], ["auto"], ["cdist-batch", "ctc"]),
    ],
)
def test_stays_sharded(platform, mode, name):
    ours, theirs, args, specs = OPERATIONS[name]
    mesh = four_devices(platform, AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    if mode == "shard_map":
        ours = jax.shard_map(ours, mesh=mesh, in_specs=tuple(specs), out_specs=ROWS)
    wrt = (0, 1) if name.startswith("cdist") else (0,)

    def step(*args):
        result = ours(*args)
        return result.sum(), result

    with jax.set_mesh(mesh):
        placed = place(mesh, args, specs)
        program = jax.jit(jax.grad(step, wrt, has_aux=True)).lower(*placed).compile()
        gradients, result = program(*placed)
    text = program.as_text().replace("-", "_")
    assert "all_gather" not in text and "all_to_all" not in text
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, ROWS), result.ndim)
    assert gradients[0].sharding.is_equivalent_to(placed[0].sharding, gradients[0].ndim)

    tensors = [to_torch(x).requires_grad_(i in wrt) for i, x in enumerate(args)]
    want = theirs(*tensors)
    want.sum().backward()
    for got, wanted in zip(
        (result, *gradients), (want, *(tensors[i].grad for i in wrt)), strict=True
    ):
        assert_close(got, wanted, 1e-3)


# The four devices hold 3, 1, 0 and 2 real rows.
IS_REAL = np.array([1, 1, 1, 0, 1, 0, 0, 0, 0, 1, 0, 1], bool)
IMAGES = np.where(IS_REAL[:, None, None], 3 + 2 * s.normal(12, 5, 3), np.nan)
COTANGENT, (SCALE, BIAS) = s.normal(12, 5, 3), s.uniform(2, 3)


def functional(x, mask, scale, bias, axis_name):
    running = jnp.zeros(3), jnp.ones(3)
    return jax_npu.sync_batch_norm(
        x, *running, scale, bias, axis_name=axis_name, axis=-1, mask=mask
    )


def with_nnx(x, mask, scale, bias, axis_name):
    nnx = pytest.importorskip("flax.nnx")
    from jax_npu.nnx import SyncBatchNorm

    layer = SyncBatchNorm(3, momentum=0.9, axis_name=axis_name, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = scale, bias
    return layer(x, mask=mask), layer.mean[...], layer.var[...]


def with_linen(x, mask, scale, bias, axis_name):
    pytest.importorskip("flax.linen")
    from jax_npu.linen import SyncBatchNorm

    layer = SyncBatchNorm(use_running_average=False, momentum=0.9, axis_name=axis_name)
    variables = layer.init(jax.random.key(0), x) | {"params": {"scale": scale, "bias": bias}}
    output, state = layer.apply(variables, x, mask=mask, mutable="batch_stats")
    return output, state["batch_stats"]["mean"], state["batch_stats"]["var"]


@pytest.mark.parametrize(
    ("layer", "mode"),
    [
        (functional, "auto"),
        (functional, "explicit"),
        (functional, "shard_map"),
        (with_nnx, "shard_map"),
        (with_linen, "shard_map"),
    ],
)
def test_sync_batch_norm_equals_batch_norm_of_the_real_rows(layer, mode):
    mesh = four_devices("npu", AxisType.Explicit if mode == "explicit" else AxisType.Auto)
    specs = ROWS, ROWS, P(), P()
    normalize = functools.partial(layer, axis_name="data" if mode == "shard_map" else None)
    if mode == "shard_map":
        normalize = jax.shard_map(normalize, mesh=mesh, in_specs=specs, out_specs=(ROWS, P(), P()))

    def step(*args):
        results = normalize(*args)
        return (results[0] * COTANGENT).sum(), results

    with jax.set_mesh(mesh):
        placed = place(mesh, (IMAGES, IS_REAL, SCALE, BIAS), specs)
        program = jax.jit(jax.grad(step, (0, 2, 3), has_aux=True)).lower(*placed).compile()
        (d_images, *d_parameters), (output, *running) = jax.device_get(program(*placed))
    assert "all_gather" not in program.as_text().replace("-", "_")

    x, scale, bias = (to_torch(a).requires_grad_() for a in (IMAGES[IS_REAL], SCALE, BIAS))
    mean, var = to_torch(np.zeros(3)), to_torch(np.ones(3))
    want = F.batch_norm(x.mT, mean, var, scale, bias, training=True).mT
    want.backward(to_torch(COTANGENT[IS_REAL]))
    ours = output[IS_REAL], d_images[IS_REAL], *d_parameters, *running
    for got, wanted in zip(ours, (want, x.grad, scale.grad, bias.grad, mean, var), strict=True):
        assert_close(got, wanted)
    assert not output[~IS_REAL].any() and not d_images[~IS_REAL].any()


def test_groups_of_devices_under_pmap():
    def normalize(x):
        groups = [[0, 1], [2, 3]]
        return jax_npu.sync_batch_norm(x, None, None, axis_name="i", axis_index_groups=groups)[0]

    x = Samples().normal(2, 6, 3)
    got = jax.pmap(normalize, "i", devices=jax.devices("npu")[:4])(x.reshape(4, 3, 3))
    want = [F.batch_norm(to_torch(half), None, None, training=True) for half in x]
    assert_close(np.asarray(got).reshape(x.shape), torch.stack(want))


@pytest.mark.parametrize(
    ("prepare", "specs"),
    [
        (lambda x: x, [P("a"), P("b")]),
        (lambda x: x, [P(("b", "a")), P(None, "a")]),
        (lambda x: x[:7], [P(("a", "b")), P()]),
        (lambda x: x.reshape(2, 4, 4), [P(("a", "b")), P()]),
    ],
    ids=["both-inputs", "columns", "uneven", "reshaped"],
)
def test_cdist_under_awkward_shardings(prepare, specs):
    mesh = Mesh(np.array(jax.devices("npu"))[[2, 0, 3, 1, 7, 6, 5, 4]].reshape(4, 2), ("a", "b"))
    args = Samples().normal(2, 8, 4)
    step = jax.jit(jax.grad(lambda x1, x2: jax_npu.cdist(prepare(x1), x2).sum(), (0, 1)))
    x1, x2 = (to_torch(x).requires_grad_() for x in args)
    cdist_in_torch(prepare(x1), x2).sum().backward()
    for got, want in zip(step(*place(mesh, args, specs)), (x1.grad, x2.grad), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", explicit_sharding.CASES)
def test_explicit_sharding_of_two_axes_and_of_operands_that_disagree(name):
    args = explicit_sharding.CASES[name].args
    last = [(i, x.ndim - 1) for i, x in enumerate(args) if x.ndim and x.shape[-1] > 1]
    leading = [(0, args[0].ndim - 2)] * (args[0].ndim > 1)
    specs = explicit_sharding.specs(args, a=last[:1], b=leading + last[1:])
    is_sampled = name in ("cross_entropy", "ctc_loss", "cdist", "batch norm of values")
    explicit_sharding.check(name, "npu" if is_sampled else "cpu", [specs])


@pytest.mark.parametrize(
    ("function", "specs", "wanted"),
    [
        (cross_entropy(losses), [P("a", "b", None), P(None, None)], P("a", None)),
        (cross_entropy(losses), [P(None, "a", None), P(None, "b")], P(None, "b")),
        (functools.partial(losses.l1_loss, reduction="none"), [P(None, "a"), P("b")], P(None, "a")),
        (losses.l1_loss, [P("a", "b"), P(None)], P()),
        (jax_npu.cdist, [P("a", None), P("b", None)], P("a", "b")),
        (jax_npu.cdist, [P("a", "b"), P("a", None)], P("a", None)),
    ],
)
def test_results_are_sharded_like_their_operands_with_no_mesh_set(function, specs, wanted):
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu")[:4])
    is_index = [False, len(specs[0]) == 3]
    args = [
        np.ones((4,) * len(x), int if i else float) for x, i in zip(specs, is_index, strict=True)
    ]
    result = function(*place(mesh, args, specs))
    assert jax.typeof(result).sharding.spec == wanted
    assert_close(result, function(*args))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_channels_of_batch_norm_need_no_communication(axis_type):
    x, mesh = Samples().normal(6, 8, 5), four_devices("npu", axis_type)
    step = jax.grad(lambda x: jnp.sin(jax_npu.sync_batch_norm(x, None, None)[0]).sum())
    with jax.set_mesh(mesh):
        program = jax.jit(step).lower(*place(mesh, [x], [P(None, "data")])).compile()
    assert not re.search("all_|permute", program.as_text().replace("-", "_"))


def test_batch_norm_over_a_mapped_axis_with_explicitly_sharded_channels():
    x, mesh = (
        Samples().normal(6, 4),
        jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("npu")[:4]),
    )

    @jax.jit
    @jax.shard_map(out_specs=P("a"), axis_names={"a"})
    def normalize(x):
        return jax_npu.sync_batch_norm(x, None, None, axis_name="a")[0]

    with jax.set_mesh(mesh):
        got = normalize(jax.device_put(x, P("a", "b")))
    assert_close(got, F.batch_norm(to_torch(x), None, None, training=True))
