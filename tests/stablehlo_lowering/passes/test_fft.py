import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import run_on


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("fft", (3, 1), {}),
        ("fft", (3, 29), {}),
        ("ifft", (2, 1000), {}),
        ("fft", (2**15,), {}),  # Three stages.
        ("fft", (2, 262), {}),  # Twice a prime that is too large for a radix.
        ("fftn", (4, 5, 6), {}),
        ("rfft2", (2, 6, 9), {}),
        ("irfft2", (6, 5), {"s": (6, 8)}),
        ("irfft", (2, 5), {"n": 9}),
        ("irfft", (3, 2), {}),
        ("rfft", (3, 400), {}),
        ("rfft", (2, 1200), {}),  # Too long to fold.
        ("irfft", (2, 601), {}),
    ],
)
def test_matches_numpy(name, shape, options):
    parts = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    x = parts[..., 0] if name.startswith("r") else parts.view(np.complex64)[..., 0]
    (actual,) = run_on("npu", lambda x: getattr(jnp.fft, name)(x, **options), x)
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), **options)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("length", [8, 9, 2062])
def test_irfft_ignores_the_imaginary_parts_that_a_real_signal_lacks(length):
    x = np.fft.rfft(np.random.default_rng(0).normal(size=(2, length))).astype(np.complex64)
    expected = np.fft.irfft(x, length)
    x.imag[:, 0] = np.nan, 1e30
    if length % 2 == 0:
        x.imag[:, -1] = 1e30, np.inf
    (actual,) = run_on("npu", lambda x: jnp.fft.irfft(x, length), x)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_work_grows_as_n_log_n():
    def flops(n):
        device = jax.sharding.SingleDeviceSharding(jax.devices("npu")[0])
        x = jax.ShapeDtypeStruct((n,), np.complex64, sharding=device)
        return jax.jit(jnp.fft.fft).lower(x).compile().cost_analysis()["flops"]

    assert flops(2**15) < 64 * 3 * flops(2**9)
