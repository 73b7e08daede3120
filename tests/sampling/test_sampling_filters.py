"""The fast filters keep the tokens that a full sort would keep."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sampling_reference import options, probabilities, realistic_logits

from localspec.sampling.filters import NEGLIGIBLE, candidates
from localspec.sampling.ranking import top_ids


def filtered(logits, chosen):
    weights, ids = candidates(logits, float(logits.max()), chosen)
    result = np.zeros(len(logits))
    result[slice(None) if ids is None else ids] = np.where(weights < NEGLIGIBLE, 0, weights)
    return result / result.sum()


def shaped_logits(shape, size, seed):
    logits = realistic_logits(size, seed)
    if shape == "ties":
        return logits.round()
    if shape == "masked":
        logits[np.random.default_rng(seed).random(size) < 0.99] = -np.inf
        logits[7] = 0
    if shape == "periodic":  # misleads top-p's sample, in one direction or the other
        logits[::61] += 6 if seed % 2 else -6
    return np.sort(logits) if shape == "sorted" else logits


SHAPES = st.sampled_from(["plain", "ties", "masked", "periodic", "sorted"])
SIZES = st.sampled_from([50, 2049, 20_011])


@given(SHAPES, SIZES, st.integers(0, 9), st.sampled_from([1, 2, 40, 50, 512, 513, 2049]))
def test_top_ids_equal_a_stable_sort(shape, size, seed, count):
    logits = shaped_logits(shape, size, seed)
    count = min(count, size)
    assert top_ids(logits, count).tolist() == sorted(np.argsort(-logits, kind="stable")[:count])


@pytest.mark.parametrize("shape", ["plain", "ties", "masked", "periodic", "sorted"])
@given(
    size=SIZES,
    seed=st.integers(0, 9),
    temperature=st.sampled_from([0.1, 0.7, 1.0, 2.0, 10.0]),
    top_k=st.sampled_from([0, 0, 0, 1, 40, 1000, 10_000, 10**9]),
    top_p=st.sampled_from([1e-9, 0.31, 0.903, 0.997, 1.0]),
    min_p=st.sampled_from([0.0, 0.0, 0.003, 1.0]),
)
@pytest.mark.slow
def test_filters_equal_the_reference(shape, size, seed, **values):
    logits, chosen = shaped_logits(shape, size, seed), options(**values)
    assert np.abs(filtered(logits, chosen) - probabilities(logits, chosen)).sum() < 1e-4


@pytest.mark.parametrize("temperature", [0.7, 2.0])
def test_top_p_sorts_only_a_small_part_of_a_full_vocabulary(monkeypatch, temperature):
    sizes, sort = [], np.sort
    monkeypatch.setattr(np, "sort", lambda values: sizes.append(len(values)) or sort(values))
    logits, chosen = realistic_logits(151_936), options(temperature=temperature, top_p=0.9)
    assert np.abs(filtered(logits, chosen) - probabilities(logits, chosen)).sum() < 1e-4
    assert max(sizes) < 8000


def test_top_p_follows_the_scores_when_a_huge_temperature_makes_all_weights_equal():
    logits = np.arange(10, dtype=np.float32)
    assert np.flatnonzero(filtered(logits, options(temperature=1e300, top_p=0.25))).tolist() == [7, 8, 9]
