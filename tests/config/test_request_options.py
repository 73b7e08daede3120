import pickle

import pytest

from localspec.config.options import KnobKwargs, RequestKwargs, RequestOptions
from localspec.engine.knobs import Knobs
from localspec.errors import ConfigError


def test_keyword_types_match_the_models():
    assert set(RequestKwargs.__annotations__) == set(RequestOptions.model_fields)
    own = ("n_parallel", "exact", "on_incompatible", "prompt_cache_dir")
    assert set(KnobKwargs.__annotations__) == {*Knobs.model_fields, *own}


def test_merged_keeps_the_rest_and_leaves_the_original():
    base = RequestOptions(seed=3, max_tokens=9)
    merged = base.merged(temperature=0, max_tokens=None)
    assert (merged.seed, merged.temperature, merged.max_tokens, merged.top_p) == (3, 0, None, 0.9)
    assert (base.temperature, base.max_tokens) == (0.7, 9)


@pytest.mark.parametrize(("given", "stop"), [("ab", ("ab",)), (["a", " "], ("a", " ")), (None, ())])
def test_stop_is_one_string_or_several(given, stop):
    assert RequestOptions(stop=given).stop == stop


def test_top_logprobs_implies_logprobs():
    assert RequestOptions().merged(top_logprobs=2).logprobs
    assert not RequestOptions(top_logprobs=0).logprobs


def test_top_k_minus_one_is_off():
    assert RequestOptions(top_k=-1).top_k == 0


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("max_tokens", 0, "at least 1"),
        ("max_tokens", 1.5, "whole number"),
        ("max_tokens", True, "not a switch"),
        ("temperature", False, "not a switch"),
        ("temperature", -0.1, "at least 0"),
        ("temperature", float("nan"), "finite"),
        ("temperature", float("inf"), "finite"),
        ("temperature", None, "a number"),
        ("temperature", "hot\nand cold", "a number"),
        ("top_k", -2, "at least 0"),
        ("top_p", 0, "above 0"),
        ("top_p", 1.1, "at most 1"),
        ("min_p", float("nan"), "finite"),
        ("seed", -1, "at least 0"),
        pytest.param("seed", 10**5000, "at most", id="huge-seed"),
        ("repeat_penalty", 0, "above 0"),
        ("frequency_penalty", 2.5, "at most 2"),
        ("presence_penalty", -3, "at least -2"),
        ("stop", ["a", ""], "non-empty"),
        ("stop", [1], "text"),
        ("stop", 1, "a list"),
        ("top_logprobs", 21, "at most 20"),
        ("raw", "perhaps", "true or false"),
        ("system", 5, "text"),
        ("reasoning_effort", "some", "'medium'"),
        ("chat_template_kwargs", [1], "must map"),
        ("chat_template_kwargs", {"messages": []}, "cannot set messages"),
        ("chat_template_kwargs", {"enable_thinking": "no"}, "true or false"),
        ("chat_template_kwargs", {"a": object()}, "only JSON data"),
        ("temprature", 1, "Did you mean temperature?"),
    ],
)
def test_a_bad_option_is_one_line_that_names_it(key, value, problem):
    with pytest.raises(ConfigError) as caught:
        RequestOptions().merged(**{key: value})
    message = str(caught.value)
    assert message.startswith(key) and problem in message and "\n" not in message
    assert str(pickle.loads(pickle.dumps(caught.value))) == message
