"""Operations that shift elements to other shards, or must leave out the padding of uneven ones."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def pad(draw):
    def widths(length):
        low, high = (draw.one_of(0, 1, draw.between(-4, 9)) for _ in range(2))
        interior = draw.one_of(0, 0, 1, 2, 3)
        is_left = length + (length - 1) * interior + min(low, 0) + min(high, 0) > 0
        return (low, high, interior) if is_left and draw.chance(0.8) else (0, 0, 0)

    x = draw.array(draw.shape(), draw.dtype(np.int16, np.complex64, np.float16))
    config = draw.note(config=[widths(n) for n in x.shape])["config"]
    if draw.chance(0.5):
        return lambda x: lax.pad(x, x.dtype.type(0), config), x
    return lambda x, fill: lax.pad(x, fill, config), x, draw.array((), x.dtype)


def pad_with_own_elements(draw):
    x = draw.array(draw.shape(draw.one_of(1, 2)))
    settings = draw.note(
        pad_width=[(draw.below(5), draw.below(5)) for _ in x.shape],
        mode=draw.one_of("wrap", "wrap", "reflect", "symmetric", "edge"),
    )
    return lambda x: jnp.pad(x, **settings), x


def _bounds(draw, length):
    start = draw.one_of(0, draw.below(length))
    stop = draw.one_of(length, start + 1, draw.between(start + 1, length))
    return start, stop, draw.one_of(1, 1, 2, 3, 5)


def strided_slice(draw):
    x = draw.array(draw.shape())
    bounds = draw.note(bounds=[_bounds(draw, n) for n in x.shape])["bounds"]
    return lambda x: lax.slice(x, *zip(*bounds, strict=True)), x


def concatenate(draw):
    shape = draw.shape()
    axis = draw.note(axis=draw.below(len(shape)))["axis"]
    shapes = [(*shape[:axis], draw.length(), *shape[axis + 1 :]) for _ in range(draw.between(2, 4))]
    return lambda *xs: jnp.concatenate(xs, axis), *map(draw.array, shapes)


def concatenated_slices(draw):
    """The partitioner looks for rotations and paddings that are written so."""
    x = draw.array(draw.shape())
    axis = draw.below(x.ndim)
    bounds = [_bounds(draw, x.shape[axis]) for _ in range(draw.between(1, 2))]
    bounds.insert(draw.below(len(bounds) + 1), draw.one_of((0, None, 1), (1, None, 1), (0, -1, 1)))
    draw.note(axis=axis, bounds=bounds)
    return lambda x: jnp.concatenate([lax.slice_in_dim(x, *b, axis) for b in bounds], axis), x


def reverse(draw):
    x = draw.array(draw.shape())
    axes = draw.note(axes=draw.some_axes(x.ndim))["axes"]
    return lambda x: lax.rev(x, axes), x


def roll(draw):
    x = draw.array(draw.shape())
    axes = draw.some_axes(x.ndim)
    shifts = [draw.between(-20, 20) for _ in axes]
    draw.note(axes=axes, shifts=shifts)
    if draw.chance(0.7):
        return lambda x: jnp.roll(x, shifts, axes), x
    return lambda x, shifts: jnp.roll(x, shifts, axes), x, np.int32(shifts)


def reshape(draw):
    factors = [draw.one_of(1, 2, 2, 3, 4, 5, 7) for _ in range(draw.between(2, 5))]

    def grouped(factors):
        cuts = [i for i in range(1, len(factors)) if draw.chance(0.5)]
        return [math.prod(group.tolist()) for group in np.split(np.array(factors), cuts)]

    x = draw.array(grouped(factors))
    shape = grouped(draw.one_of(factors, draw.random.permutation(factors)))
    draw.note(shape=shape)
    return lambda x: x.reshape(shape), x


def reshard(draw):
    x = draw.array(draw.shape(draw.between(1, 3)))
    order = draw.note(order=draw.one_of(tuple(range(x.ndim)), draw.order(x.ndim)))["order"]
    return lambda x: -x.transpose(order), x


def broadcast(draw):
    shape = draw.shape(draw.between(2, 3))
    axes, counted = draw.some_axes(len(shape)), draw.below(len(shape))
    draw.note(shape=shape, axes=axes, counted=counted)

    def function(x):
        ramp = lax.broadcasted_iota(x.dtype, shape, counted)
        return lax.broadcast_in_dim(x, shape, axes) + ramp

    return function, draw.array([draw.one_of(1, shape[axis], shape[axis]) for axis in axes])


def bitcast(draw):
    x = draw.array(draw.shape(draw.one_of(1, 2)), np.int32)
    if draw.chance(0.5):
        return lambda x: lax.bitcast_convert_type(x, np.int16), x
    return lambda x: lax.bitcast_convert_type(x, np.int32), draw.array((*x.shape, 2), np.int16)


def reduce(draw):
    x = draw.array(draw.shape())
    function = draw.one_of(jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.all, jnp.var)
    axes = draw.some_axes(x.ndim)
    draw.note(function=function.__name__, axes=axes)
    return lambda x: function(x, axes[0] if "arg" in function.__name__ else axes), x


def product(draw):
    spec = draw.one_of("ij,jk->ik", "bij,bjk->bik", "ijk,jkl->li", "i,i->", "bi,bj->bij")
    draw.note(spec=spec)
    lengths = {axis: draw.length() for axis in "bijkl"}
    shapes = [[lengths[axis] for axis in x] for x in spec.partition("->")[0].split(",")]
    return lambda a, b: jnp.einsum(spec, a, b, precision="highest"), *map(draw.array, shapes)


def fft(draw):
    x = draw.array(draw.shape(draw.one_of(1, 1, 2)) if draw.chance(0.8) else (2, 4, 8))
    name = draw.one_of("fftn", "fftn", "ifftn", "rfftn", "irfftn")
    axes = tuple(range(draw.below(x.ndim), x.ndim))
    draw.note(name=name, axes=axes)
    if name != "rfftn":
        x = np.complex64(x + 1j * draw.array(x.shape))
    lengths = [max(x.shape[axis], 2) for axis in axes]
    return lambda x: getattr(jnp.fft, name)(x, lengths, axes), x


def scan(draw):
    x = draw.array(draw.shape(2))
    reverse = draw.note(reverse=draw.chance(0.5))["reverse"]

    def step(total, row):
        return jnp.roll(total, 1) + row, total

    return lambda x: lax.scan(step, x[0], x, reverse=reverse), x


def random_bits(draw):
    x = draw.array(draw.shape())
    return lambda x: x + jax.random.uniform(jax.random.key(0), x.shape), x


KINDS = [
    pad,
    pad_with_own_elements,
    strided_slice,
    concatenate,
    concatenated_slices,
    reverse,
    roll,
    reshape,
    reshard,
    broadcast,
    bitcast,
    reduce,
    product,
    fft,
    scan,
    random_bits,
]
