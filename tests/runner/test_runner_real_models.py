"""Trained weights and real tokenizers."""

from contextlib import closing

import numpy as np
import pytest
from runner_support import GREEDY, SEEDED, assert_accepted_and_rejected, drafted, outcome, plain

from localspec import ConfigError
from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel

pytestmark = [pytest.mark.slow, pytest.mark.real_model]

GPT2 = "openai-community/gpt2:q8_0"
STORY = "Once upon a time, in a small village by the sea, there lived an old fisherman who"


def test_smollm2_answers_sensibly_and_equals_plain(real_model):
    target, draft = real_model("smollm2_135m:q8_0"), real_model("smollm2_135m:q4_0")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    replies = []
    for start in (lambda: plain(target), lambda: drafted(target, draft)):
        with start() as runner:
            answer = runner.chat(question, max_tokens=300, **GREEDY)  # its length differs between CPUs
            replies.append([answer, runner.generate(STORY, max_tokens=24, **SEEDED)])
    expected, results = replies
    assert "Paris" in expected[0].text and expected[0].finish_reason == "stop"
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert_accepted_and_rejected(*results)


def test_gpt2_equals_plain(real_model):
    model = real_model(GPT2)
    with plain(model) as alone:
        expected = alone.generate(STORY, max_tokens=32, **SEEDED)
    with drafted(model, model, 4, {"draft": {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}}) as runner:
        result = runner.generate(STORY, max_tokens=32, **SEEDED)
    assert outcome(result) == outcome(expected) and result.exact
    assert_accepted_and_rejected(result)


def test_gpt2_matches_the_stock_kernels(real_model):
    chances = []
    for stock in (False, True):
        with closing(LlamaModel(real_model(GPT2), Knobs(n_threads=1), 32, stock_kernels=stock)) as model:
            tokens = model.vocabulary.encode([(STORY, True)])
            logits = model.score(tokens, len(tokens)).astype(np.float64)
        chances.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    ours, theirs = chances
    divergence = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    assert divergence.mean() < 0.02


def test_gpt2_refuses_a_context_past_its_table_of_positions(real_model):
    with pytest.raises(ConfigError, match="at most 1024"):
        plain(real_model(GPT2), context_length=1025)
