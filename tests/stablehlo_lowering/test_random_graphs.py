import pytest

from tests import random_graphs


@pytest.mark.parametrize("seed", range(16))
def test_both_emitters_agree_with_the_cpu(seed):
    random_graphs.check(seed)
