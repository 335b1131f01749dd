"""The random choices of one case."""

import numpy as np


class Draws:
    def __init__(self, seed, *, for_oracle=False):
        self.random, self.noted = np.random.default_rng(seed), {}
        self.for_oracle = for_oracle

    def note(self, **settings):
        """Keeps the settings for the report of a failure, and returns them."""
        self.noted |= settings
        return settings

    def below(self, stop):
        return int(self.random.integers(stop))

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def chance(self, probability):
        return bool(self.random.random() < probability)

    def one_of(self, *choices):
        return choices[self.below(len(choices))]

    def order(self, count):
        return tuple(self.random.permutation(count).tolist())

    def some_axes(self, rank):
        return tuple(sorted(self.order(rank)[: self.between(1, rank)]))

    def length(self):
        """As often one that divides among the devices as any other."""
        return self.one_of(4, 8, 12, 16, 24) if self.chance(0.5) else self.between(1, 19)

    def shape(self, rank=None):
        return tuple(self.length() for _ in range(rank or self.one_of(1, 1, 2, 2, 3)))

    def array(self, shape, dtype=np.float32):
        """Whole numbers, whose sums are exact in any order. There are ties, but no zeros."""
        signs = self.random.choice([-1, 1], shape)
        return np.asarray(signs * self.random.integers(1, 10, shape), dtype)

    def dtype(self, *others):
        return self.one_of(np.float32, self.one_of(*others))

    def indices(self, shape, low, high):
        return np.asarray(self.random.integers(low, high + 1, shape), np.int32)
