"""Runs library calls on arrays that are laid out in the on-chip buffer, and reads them back."""

from dataclasses import dataclass

import numpy as np
from final_ir_writer import DTYPES, KernelWriter, Ssa
from kernel_launcher import launch


@dataclass(frozen=True)
class Placed(Ssa):
    element: str
    places: np.ndarray  # Of each element, counted in elements from the start of the buffer.


class Bench(KernelWriter):
    """The buffer starts as noise, and whatever is not a result must come back unchanged."""

    def __init__(self, size=32768):
        super().__init__("*i8")
        self.image = np.frombuffer(np.random.default_rng(0).bytes(size), np.uint8).copy()
        self._end = 0
        self._whole = self.window(self.arguments[0], [size]), self.tile(0, "i8", [size])
        self.load(*self._whole, "i8")
        self.barrier()

    def place(self, element, shape, values=None, *, strides=None, offset=0):
        """By default, each row starts on a 32-byte block."""
        bits = 1 if element == "i1" else 8 * np.dtype(DTYPES[element]).itemsize
        if strides is None:
            padded = (*shape[:-1], -(-shape[-1] * bits // 256) * 256 // bits)
            strides = [int(np.prod(padded[axis + 1 :])) for axis in range(len(shape))]
        tile = self.tile(self._end, element, shape, strides, offset)
        places = self._end * 8 // bits + offset + np.tensordot(strides, np.indices(shape), 1)
        self._end = (int(places.max()) * bits // 256 + 1) * 32
        placed = Placed(tile.name, tile.type, element, places)
        if values is not None:
            self.write(self.image, placed, values)
        return placed

    def put(self, element, values, **layout):
        return self.place(element, values.shape, values, **layout)

    def run(self, *results, checking=True):
        self.barrier()
        self.store(*reversed(self._whole), "i8")
        after = self.image.copy()
        launch(self.binary(), after, checking=checking)
        values = [self.read(after, result) for result in results]
        expected = self.image.copy()
        for result, value in zip(results, values, strict=True):
            self.write(expected, result, value)
        np.testing.assert_array_equal(after, expected, "bytes outside the results changed")
        return values[0] if len(values) == 1 else values

    @staticmethod
    def read(image, tile):
        if tile.element == "i1":
            return np.unpackbits(image, bitorder="little")[tile.places].astype(bool)
        return image.view(DTYPES[tile.element])[tile.places]

    @staticmethod
    def write(image, tile, values):
        if tile.element == "i1":
            bits = np.unpackbits(image, bitorder="little")
            bits[tile.places] = values
            image[:] = np.packbits(bits, bitorder="little")
        else:
            image.view(DTYPES[tile.element])[tile.places] = values


def sample(element, shape, seed=0):
    """Random values, and among the floats every special kind."""
    random, dtype = np.random.default_rng(seed), np.dtype(DTYPES[element])
    if element == "i1":
        return random.random(shape) < 0.5
    if dtype.kind == "i":
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
        return np.where(random.random(shape) < 0.3, values % 4, values)
    special = random.choice([0.0, 1.0, 2.5, -3.5, 1e-40, 1e-6, np.inf, -np.inf, np.nan], shape)
    return np.where(random.random(shape) < 0.3, special, 4 * random.normal(size=shape)).astype(
        dtype
    )


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    if actual.dtype.kind not in "ib":
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, strict=True)
