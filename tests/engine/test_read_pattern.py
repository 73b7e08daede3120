import random

import pytest

from localspec.engine.llama.read_pattern import ReadPattern


@pytest.mark.parametrize("far_cost", [0.8, 1.2])
def test_the_faster_way_is_kept_through_noise_and_mixed_sizes(far_cost):
    rng, pattern = random.Random(1), ReadPattern()
    for _ in range(200):
        rows = rng.choice([1, 1, 2, 4, 128])
        pattern.observe((rows, 0), rows * (far_cost if pattern.far_ahead else 1) * rng.uniform(0.95, 1.05))
    assert pattern.far_ahead == (far_cost < 1)
