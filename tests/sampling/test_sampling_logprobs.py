import math

import numpy as np
import pytest
from sampling_reference import options, probabilities, realistic_logits

from localspec.errors import EngineError
from localspec.sampling.filters import top_logprobs


@pytest.mark.parametrize("n", [0, 1, 20])
def test_logprobs_are_the_log_softmax(n):
    logits = realistic_logits(50_000) + 1000
    expected = np.log(probabilities(logits, options()))
    own, best = top_logprobs(logits, 123, n)
    assert own == pytest.approx(expected[123], abs=1e-5)
    assert best == [(i, pytest.approx(expected[i], abs=1e-5)) for i in np.argsort(-logits)[:n]]


@pytest.mark.parametrize("values", [[5, -np.inf, 5], [np.inf, 0, np.inf]])
def test_ties_are_listed_by_id_and_impossible_tokens_are_left_out(values):
    half = pytest.approx(math.log(0.5))
    assert top_logprobs(np.array(values, np.float32), 1, 20) == (-math.inf, [(0, half), (2, half)])


def test_nan_is_an_error():
    with pytest.raises(EngineError, match="NaN"):
        top_logprobs(np.array([1, np.nan], np.float32), 0, 1)
