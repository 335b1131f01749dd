"""Operations whose data decide which shard an element comes from, or goes to."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _piece(draw, shape):
    """Its sizes, and starts that may be out of range."""
    sizes = [draw.one_of(1, n, draw.between(1, n)) for n in shape]
    starts = [draw.one_of(0, draw.below(n), draw.between(-2, n + 2)) for n in shape]
    draw.note(sizes=sizes, starts=starts)
    return sizes, starts


def dynamic_slice(draw):
    x = draw.array(draw.shape())
    sizes, starts = _piece(draw, x.shape)

    def function(x, starts=starts):
        return lax.dynamic_slice(x, list(starts), sizes)

    return (function, x) if draw.chance(0.3) else (function, x, np.int32(starts))


def dynamic_update(draw):
    x = draw.array(draw.shape())
    sizes, starts = _piece(draw, x.shape)

    def function(x, piece, starts=starts):
        return lax.dynamic_update_slice(x, piece, list(starts))

    arrays = x, draw.array(sizes)
    return (function, *arrays) if draw.chance(0.5) else (function, *arrays, np.int32(starts))


def update_from_a_slice(draw):
    """The partitioner looks for copies within an array that are written so."""
    x = draw.array(draw.shape())
    sizes, starts = _piece(draw, x.shape)
    first = [draw.between(0, n - size) for n, size in zip(x.shape, sizes, strict=True)]
    source = draw.one_of("itself", "another", "a number")
    draw.note(first=first, source=source)

    def function(x, y):
        piece = lax.slice(x if source == "itself" else y, first, np.add(first, sizes).tolist())
        piece = jnp.full(sizes, 77.0) if source == "a number" else piece
        return lax.dynamic_update_slice(x, piece, starts)

    return function, x, draw.array(x.shape)


def _lookup(draw):
    """An array, its indices, and how they gather from it: whole, in windows, or in batches."""
    shape = draw.shape()
    indexed = draw.some_axes(len(shape))
    batched = tuple(x for x in range(len(shape)) if x not in indexed and draw.chance(0.4))
    collapsed = tuple(x for x in indexed if draw.chance(0.7))
    sizes = [
        1 if axis in (*batched, *collapsed) else draw.one_of(n, n, draw.between(1, n))
        for axis, n in enumerate(shape)
    ]
    batch = (*(shape[x] for x in batched), *draw.shape(1)[: draw.one_of(0, 1, 1, 1)])
    kept = len(shape) - len(batched) - len(collapsed)
    numbers = lax.GatherDimensionNumbers(
        tuple(sorted(draw.order(len(batch) + kept)[:kept])),
        collapsed,
        indexed,
        batched,
        tuple(range(len(batched))),
    )
    indices = np.stack([draw.indices(batch, -2, shape[x] + 1) for x in indexed], -1)
    indices = indices.astype(draw.one_of(np.int32, np.int32, np.int16, np.uint16, np.uint32))
    draw.note(numbers=numbers, sizes=sizes, indices=indices.dtype.name)
    return draw.array(shape), indices, numbers, sizes


def gather(draw):
    x, indices, numbers, sizes = _lookup(draw)
    mode = draw.note(mode=draw.one_of("clip", "fill"))["mode"]
    return lambda x, i: lax.gather(x, i, numbers, sizes, mode=mode, fill_value=77), x, indices


def scatter(draw):
    x, indices, numbers, sizes = _lookup(draw)
    function = draw.one_of(
        lax.scatter, lax.scatter_add, lax.scatter_sub, lax.scatter_mul, lax.scatter_max
    )
    mode = draw.one_of("clip", "drop")
    draw.note(function=function.__name__, mode=mode)
    gathered = jax.eval_shape(lambda: lax.gather(x, indices, numbers, sizes))
    updates = draw.array(gathered.shape)
    if function is lax.scatter:  # Which of several updates wins is open.
        updates = np.full_like(updates, 77)
    if function is lax.scatter_mul:
        updates = np.sign(updates)
    numbers = lax.ScatterDimensionNumbers(*numbers)
    return lambda x, i, u: function(x, i, u, numbers, mode=mode), x, indices, updates


def along_an_axis(draw):
    x = draw.array(draw.shape())
    axis = draw.note(axis=draw.below(x.ndim))["axis"]
    shape = (*x.shape[:axis], draw.length(), *x.shape[axis + 1 :])

    def function(x, indices):
        places = list(jnp.indices(shape, sparse=True))
        places[axis] = indices
        return jnp.take_along_axis(x, indices, axis), x[*places], x.at[*places].add(1)

    return function, x, draw.indices(shape, 0, x.shape[axis] - 1)


def sort(draw):
    shape = draw.shape()
    settings = draw.note(dimension=draw.below(len(shape)), num_keys=draw.one_of(1, 2))
    arrays = [draw.array(shape, draw.one_of(np.float32, np.int32)) for _ in range(3)]
    if draw.chance(0.3):
        return lambda x: jnp.argsort(x, settings["dimension"], descending=True), arrays[0]
    return lambda *xs: lax.sort(xs, **settings), *arrays[: settings["num_keys"] + draw.below(2)]


def top_k(draw):
    x = draw.array((*draw.shape()[1:], draw.one_of(draw.length(), draw.between(20, 70))))
    x = draw.one_of(x, np.int32(x), np.where(x < 7, -np.inf, x))
    k = draw.note(k=min(draw.one_of(1, 2, 3, draw.length()), x.shape[-1]))["k"]
    if x.dtype.kind == "f" and draw.chance(0.3):
        return lambda x: lax.approx_max_k(x, k, recall_target=1.0)[0], x
    return lambda x: lax.top_k(x, k), x


KINDS = [
    dynamic_slice,
    dynamic_update,
    update_from_a_slice,
    gather,
    scatter,
    along_an_axis,
    sort,
    top_k,
]
