"""CTC against torch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_oracle import F, Samples, assert_close, assert_like_torch, run_on, to_torch, torch

from jax_npu import losses

platforms = pytest.mark.parametrize("platform", ["cpu", "npu"])

LOGITS = Samples().normal(12, 3, 6)
PADDED = np.int32([[1, 1, 2, 1], [4, -1, -1, -1], [3, 2, 2, 99]])
FRAMES, LENGTHS = np.int32([12, 7, 9]), np.int32([4, 1, 3])


def check(*args, platform, reduction="none", tolerance=1e-3, **options):
    """Differentiates through log-softmax, the only form in which torch's gradient is exact."""

    def ours(x, *rest):
        log_probs = jax.nn.log_softmax(x.astype(jnp.float32))
        return losses.ctc_loss(log_probs, *rest, reduction=reduction, **options)

    def theirs(x, *rest):
        return F.ctc_loss(x.log_softmax(-1), *rest, reduction=reduction, **options)

    assert_like_torch(ours, theirs, args, platform=platform, tolerance=tolerance)


@functools.partial(jax.grad, has_aux=True)
def gradient_and_losses(*args):
    each = losses.ctc_loss(*args, reduction="none")
    return each.sum(), each


def losses_and_gradient(platform, *args):
    gradient, each = run_on(platform, gradient_and_losses, *args)
    return np.asarray(each), np.asarray(gradient)


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((LOGITS, PADDED, FRAMES, LENGTHS), {"blank": 5, "reduction": "mean"}),
        ((LOGITS, np.int32([1, 1, 2, 1, 4, 3, 2, 2]), FRAMES, LENGTHS), {"reduction": "sum"}),
        ((LOGITS[:, 0], PADDED[0], np.array(FRAMES[0]), np.array(LENGTHS[0])), {}),
        ((LOGITS, PADDED, np.int32([12, 0, 9]), np.int32([0, 0, 3])), {"reduction": "mean"}),
        ((LOGITS, PADDED[:, :0], FRAMES, 0 * LENGTHS), {}),
        ((LOGITS, PADDED, np.int32([4, 0, 4]), LENGTHS), {"zero_infinity": True}),
        ((LOGITS[:2], PADDED, np.int32([2, 2, 2]), LENGTHS), {"zero_infinity": True}),
    ],
    ids=["padded", "concatenated", "unbatched", "empty", "no-labels", "unalignable", "too-long"],
)
def test_layouts(args, options):
    check(*args, platform="npu", **options)


def test_portable_form():
    """One sample has repeats, one neither frames nor labels, and one too few frames."""
    lengths = np.int32([11, 0, 3]), np.int32([4, 0, 3])
    check(LOGITS, PADDED, *lengths, platform="cpu", zero_infinity=True)


@pytest.mark.parametrize(
    ("frames", "classes", "width"), [(1300, 4, 600), (21, 20011, 9)], ids=["labels", "classes"]
)
def test_sizes_beyond_one_tile(frames, classes, width):
    s = Samples()
    targets = s.classes(3, width, low=1, count=classes)
    counts = np.int32([frames, frames - 1, frames // 2]), np.int32([width, width - 4, 3])
    check(s.normal(frames, 3, classes), targets, *counts, platform="npu", tolerance=5e-3)


def exact_in_torch(log_probs, *rest):
    """torch's loss, written so that its gradient lacks the extra `exp(log_probs)`."""
    is_real = to_torch(np.arange(len(log_probs)))[:, None] < rest[1]
    shift = (log_probs.logsumexp(-1) * is_real).sum(0)
    return F.ctc_loss(log_probs.log_softmax(-1), *rest, reduction="none") - shift


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_gradient_is_the_true_derivative(dtype):
    ours = functools.partial(losses.ctc_loss, reduction="none")
    args = LOGITS.astype(dtype), PADDED, FRAMES, LENGTHS
    assert_like_torch(ours, exact_in_torch, args, platform="npu")


@platforms
def test_impossible_classes_and_padding_get_no_gradient(platform):
    log_probs = LOGITS.copy()
    log_probs[:, :, 5] = log_probs[3, 0, 2] = log_probs[4, 0, 0] = -np.inf
    log_probs[7:, 1] = np.nan
    each, gradient = losses_and_gradient(platform, log_probs, PADDED, FRAMES, LENGTHS)
    assert_close(each, F.ctc_loss(*map(to_torch, (log_probs, PADDED, FRAMES, LENGTHS)), 0, "none"))
    assert not gradient[~np.isfinite(log_probs)].any()
    np.testing.assert_allclose(gradient.sum((0, 2)), -FRAMES, 1e-5)


@platforms
@pytest.mark.parametrize(
    ("frames", "length", "label", "loss"),
    [(4, 4, 1, np.inf), (13, 4, 1, np.nan), (12, 5, 1, np.nan), (12, 4, 6, np.nan)],
)
def test_a_bad_sample_spoils_only_itself(platform, frames, length, label, loss):
    args = PADDED.copy(), FRAMES.copy(), LENGTHS.copy()
    args[0][0, 0], args[1][0], args[2][0] = label, frames, length
    each, gradient = losses_and_gradient(platform, LOGITS, *args)
    np.testing.assert_equal(each[0], loss)
    assert np.isnan(gradient[:, 0]).any()
    assert np.isfinite(each[1:]).all() and np.isfinite(gradient[:, 1:]).all()


def test_lengths_as_python_values():
    targets = np.int32([1, 1, 2, 1, 4, 3, 2, 2])
    lengths = (12, 7, 9), [4, 1, 3]
    want = F.ctc_loss(to_torch(LOGITS), to_torch(targets), *lengths)
    assert_close(losses.CTCLoss()(LOGITS, targets, *lengths), want)


@platforms
def test_vmap(platform):
    def ours(stack, *rest):
        return jax.vmap(lambda x: losses.ctc_loss(x, *rest, reduction="none"))(stack)

    def theirs(stack, *rest):
        return torch.stack([exact_in_torch(x, *rest) for x in stack])

    args = np.stack([LOGITS, LOGITS[::-1]]), PADDED, FRAMES, LENGTHS
    assert_like_torch(ours, theirs, args, platform=platform)


def test_second_derivatives_match_differences_of_torch_gradients():
    direction, rest = Samples(2).normal(*LOGITS.shape), (PADDED, FRAMES, LENGTHS)

    def torch_gradient(step):
        x = (to_torch(LOGITS) + step * to_torch(direction)).requires_grad_()
        exact_in_torch(x, *map(to_torch, rest)).sum().backward()
        return x.grad

    gradient = jax.grad(lambda x: losses.ctc_loss(x, *rest, reduction="sum"))
    want = (torch_gradient(1e-5) - torch_gradient(-1e-5)) / 2e-5
    forward = run_on("cpu", lambda x: jax.jvp(gradient, [x], [direction])[1], LOGITS)
    reverse = run_on("cpu", jax.grad(lambda x: jnp.vdot(gradient(x), direction)), LOGITS)
    for got in (forward, reverse):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_launches_do_not_grow_with_the_frames():
    def launches(frames):
        args = np.zeros((frames, 3, 6), np.float32), PADDED, FRAMES, LENGTHS
        lowered = jax.jit(jax.grad(losses.ctc_loss)).lower(
            *jax.device_put(args, jax.devices("npu")[0])
        )
        assert "stablehlo.while" not in lowered.as_text()
        return lowered.compile().cost_analysis()["launches"]

    assert launches(12) == launches(1200)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "log_probs", LOGITS[0, 0]),
        (TypeError, "targets", np.float32(PADDED)),
        (ValueError, "targets", PADDED[:2]),
        (ValueError, "targets", PADDED[0]),
        (ValueError, "input_lengths", FRAMES[:2]),
        (ValueError, "input_lengths", (13, 1, 1)),
        (ValueError, "target_lengths", (1, -1, 1)),
        (ValueError, "blank", 6),
        (ValueError, "reduction", "average"),
    ],
)
def test_bad_arguments_are_named(error, name, value):
    good = {
        "log_probs": LOGITS,
        "targets": PADDED,
        "input_lengths": FRAMES,
        "target_lengths": LENGTHS,
    }
    with pytest.raises(error, match=name):
        losses.ctc_loss(**good | {name: value})
