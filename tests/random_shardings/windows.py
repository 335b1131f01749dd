"""Operations whose windows reach into the neighbours' shards. Each gives a function and arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _axis(draw, length, *, dilates=True, crops=True):
    """A window's size, stride, padding, base dilation and own dilation, with a result."""
    while True:
        size, stride = draw.one_of(1, 2, 2, 3, 3, 4, 5, 7, length), draw.one_of(1, 1, 1, 2, 2, 3, 4)
        base, own = (draw.one_of(1, 1, 1, 2, 3) if dilates else 1 for _ in range(2))
        reach = (size - 1) * own + 1
        any_padding = tuple(draw.between(-2 * crops, reach + 1) for _ in range(2))
        padding = draw.one_of((0, 0), ((reach - 1) // 2, reach // 2), (reach - 1, 0), any_padding)
        stretched = (length - 1) * base + 1
        if stretched + sum(padding) >= reach and stretched + sum(min(x, 0) for x in padding) > 0:
            return size, stride, padding, base, own


def _window(draw, shape, **options):
    pooled = draw.some_axes(len(shape))[:2]
    axes = [
        _axis(draw, length, **options) if axis in pooled else (1, 1, (0, 0), 1, 1)
        for axis, length in enumerate(shape)
    ]
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    return draw.note(**dict(zip(names, zip(*axes, strict=True), strict=True)))


def _with_gradient(draw, function, *arrays, of=0):
    """The gradient of one operand, for a cotangent that has a sharding of its own."""

    def gradient(cotangent, *xs):
        return jax.vjp(function, *xs)[1](cotangent)[of]

    result = jax.eval_shape(function, *arrays)
    return gradient, draw.array(result.shape, result.dtype), *arrays


def reduce_window(draw):
    x = draw.array(draw.shape())
    reducer, start, x = draw.one_of(
        (lax.add, 0.0, x),
        (lax.add, 0, np.int32(x)),
        (lax.max, -np.inf, x),
        (lax.min, np.inf, x),
        (lax.max, 3.0, x),
        (lax.mul, 1.0, np.sign(x)),
        (lax.bitwise_or, False, x > 7),
        (lax.bitwise_and, True, x < 8),
        (lax.bitwise_xor, 0, np.int32(x)),
    )
    draw.note(reducer=reducer.__name__)
    window = _window(draw, x.shape)
    return lambda x: lax.reduce_window(x, x.dtype.type(start), reducer, **window), x


def reduce_window_of_pairs(draw):
    def larger(a, b):
        is_first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
        return tuple(lax.select(is_first, x, y) for x, y in zip(a, b, strict=True))

    shape = draw.shape()
    window = _window(draw, shape)
    return (
        lambda *xs: lax.reduce_window(xs, (-np.inf, -99), larger, **window),
        draw.array(shape),
        draw.array(shape, np.int32),
    )


def _extreme_pooling(draw, shape, **options):
    reducer, start = draw.one_of((lax.max, -np.inf), (lax.min, np.inf))
    window = _window(draw, shape, crops=False, **options)
    return lambda x: lax.reduce_window(x, x.dtype.type(start), reducer, **window)


def select_and_scatter(draw):
    x = draw.array(draw.shape(), draw.dtype(np.float16))
    return _with_gradient(draw, _extreme_pooling(draw, x.shape, dilates=False), x)


def select_and_gather_add(draw):
    shape = draw.shape()
    pool = _extreme_pooling(draw, shape)
    distinct = np.float32(draw.order(np.prod(shape))).reshape(shape)
    return lambda x, tangent: jax.jvp(pool, [x], [tangent])[1], distinct, draw.array(shape)


def gradient_of_sum_pooling(draw):
    x = draw.array(draw.shape())
    window = _window(draw, x.shape, crops=False)
    return _with_gradient(draw, lambda x: lax.reduce_window(x, 0.0, lax.add, **window), x)


def convolution(draw):
    lengths = draw.shape(draw.one_of(1, 1, 2))
    axes = [_axis(draw, x) for x in lengths]
    batch, inputs, outputs = (draw.one_of(1, 2, 3, 4, 8) for _ in range(3))
    groups = draw.one_of(2, 3, 4, 8)
    counts = draw.one_of((1, 1), (1, 1), (groups, 1), (1, groups))
    return _convolution(draw, lengths, axes, batch, inputs, outputs, *counts)


def grouped_product(draw):
    """The partitioner takes a window of one tap, or of the whole axis, for part of a product."""
    (length,), groups = draw.shape(1), draw.one_of(4, 8, 12)
    axis = draw.one_of(1, length), 1, (0, 0), 1, 1
    sizes = [draw.one_of(1, 1, 2, 4) for _ in range(3)]
    case = _convolution(draw, [length], [axis], *sizes, *draw.one_of((groups, 1), (1, groups)))
    return case if draw.chance(0.5) else _with_gradient(draw, *case, of=draw.below(2))


def _convolution(draw, lengths, axes, batch, inputs, outputs, features, batches):
    sizes, strides, padding, base, own = zip(*axes, strict=True)
    shapes = [
        (batch * batches, inputs * features, *lengths),
        (outputs * features * batches, inputs, *sizes),
    ]
    orders = [draw.order(2 + len(lengths)) for _ in range(3)]
    settings = draw.note(
        window_strides=strides,
        padding=padding,
        lhs_dilation=base,
        rhs_dilation=own,
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        feature_group_count=features,
        batch_group_count=batches,
    )
    pairs = zip(shapes, orders[:2], strict=True)
    arrays = [draw.array(shape).transpose(np.argsort(order)) for shape, order in pairs]

    def convolve(x, w, **changed):
        return lax.conv_general_dilated(x, w, precision="highest", **settings | changed)

    def pad_first(x, w):
        """With negative padding, which gradients have too, XLA:CPU may read the next image."""
        config = [(0, 0, 0)] * 2 + [(*pair, n - 1) for pair, n in zip(padding, base, strict=True)]
        x = lax.pad(x, 0.0, [config[axis] for axis in np.argsort(orders[0])])
        return convolve(x, w, padding="VALID", lhs_dilation=None)

    return pad_first if draw.for_oracle else convolve, *arrays


def gradient_of_images(draw):
    return _with_gradient(draw, *convolution(draw), of=0)


def gradient_of_filters(draw):
    return _with_gradient(draw, *convolution(draw), of=1)


def alike_windows(draw):
    """They need the same halos of one array, but fill them differently."""
    x = draw.array((2, *draw.shape(2)))
    taps, stride = draw.between(2, 5), draw.one_of(1, 1, 2)
    padding = [(0, 0), (0, 0), (taps // 2, taps // 2 + 1)]
    draw.note(taps=taps, stride=stride)

    def function(x, filters):
        window = (1, 1, taps), (1, 1, stride), padding
        return (
            lax.reduce_window(x, -np.inf, lax.max, *window),
            lax.reduce_window(x, 0.0, lax.add, *window),
            lax.conv(x, filters, [stride], padding[2:], precision="highest"),
            *(jnp.pad(x, padding, constant_values=fill) for fill in (0, 77)),
        )

    return function, x, draw.array((x.shape[1], x.shape[1], taps))


def cumulative(draw):
    x = draw.array(draw.one_of(draw.shape(), (draw.between(20, 300),)))
    function, x = draw.one_of(
        (lax.cumsum, x),
        (lax.cummax, x),
        (lax.cummin, x),
        (lax.cumprod, np.sign(x)),
        (lax.cumlogsumexp, x),
        (lambda x, **settings: lax.associative_scan(jnp.add, x, **settings), x),
    )
    draw.note(function=function.__name__)
    settings = draw.note(axis=draw.below(x.ndim), reverse=draw.chance(0.5))
    return lambda x: function(x, **settings), x


KINDS = [
    reduce_window,
    reduce_window_of_pairs,
    select_and_scatter,
    select_and_gather_add,
    gradient_of_sum_pooling,
    convolution,
    gradient_of_images,
    gradient_of_filters,
    grouped_product,
    alike_windows,
    cumulative,
]
