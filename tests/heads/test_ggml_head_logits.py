"""A wrongly wired head is only slow, so its logits are compared with an independent implementation."""

import ggml_head_checkpoints as made
import numpy as np
import pytest
from ggml_head_driver import Reply, Spy, opened, random_tokens, states_of
from ggml_head_reference import TOLERANCE, distance, reference_logits, target_matrix
from tiny import N_VOCAB

from localspec.engine.heads.network import RESCORED
from localspec.engine.kernels.binding import Hook
from localspec.errors import CancelledError
from localspec.heads.eagle.drafter import KEPT_STATES

_SHORT = {"factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT}


def _wrapped(saved):
    return made.Saved("eagle", {"model_type": "eagle", "model": saved.config}, saved.tensors)


# The checkpoint, the target's options, and faults that this case must be able to show.
CASES = {
    "medusa": (made.original_medusa, {}, ["earlier state", "next head", "no bias"]),
    "medusa, two layers, in its base model": (lambda: made.original_medusa(2, prefix="medusa_head."), {}, []),
    "medusa, no layers": (lambda: made.original_medusa(0), {}, ["next head"]),
    "medusa, the target's output": (lambda: made.original_medusa(outputs=False), {"quant": "q4_0"}, []),
    "vllm medusa": (lambda: made.vllm_medusa(medusa_fc_bias=True, logit_scale=2.0), {}, ["no bias"]),
    "vllm medusa, short outputs": (lambda: made.vllm_medusa(mapped=50, rows=50), {}, []),
    "vllm medusa, one output": (lambda: made.vllm_medusa(50, original_lm_head=True), {}, ["next head"]),
    "mlp": (made.mlp, {}, ["earlier state", "earlier token", "no bias", "other scaling"]),
    "mlp, tied": (
        lambda: made.mlp(96, "speculator.", tie_weights=True, scale_input=True),
        {"quant": "q4_0"},
        ["other scaling"],
    ),
    "mlp, rows of no whole blocks": (lambda: made.mlp(75), {}, []),
    "eagle": (
        made.eagle,
        {},
        ["earlier state", "earlier token", "swapped halves", "neighbours rotate", "input norm", "no bias"],
    ),
    "eagle for qwen2": (
        lambda: made.eagle(
            kv_heads=2, inner=200, has=["unused_norm"], bias=False, qkv_bias=True, rope_theta=100
        ),
        {"arch": "qwen2", "quant": "q4_0"},
        ["no bias"],
    ),
    "eagle, two layers, wrapped": (
        lambda: _wrapped(made.eagle(2, 1, has=["lm_head"], prefix="model.", rope_scaling=_LLAMA3)),
        {},
        ["no rope scaling"],
    ),
    "eagle, yarn, tied target": (
        lambda: made.eagle(has=["qk_norm"], head_dim=32, rope_scaling={"rope_type": "yarn", **_SHORT}),
        {"arch": "gemma3"},
        ["no rope scaling"],
    ),
    "eagle, linear": (
        lambda: made.eagle(rope_scaling={"rope_type": "linear", "factor": 4}),
        {},
        ["no rope scaling"],
    ),
}


def worst(saved, target, asked, **options):
    return max(distance(logits, reference_logits(saved, target, *args, **options)) for logits, args in asked)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_logits_equal_the_published_architectures(case, tiny, tmp_path):
    make, options, faults = CASES[case]
    saved, path = make(), tiny(**options)
    with opened(saved.method, saved.convert(tmp_path, path), path) as (head, target):
        script = random_tokens(50, 1)
        first = Reply(head.drafter(0), target, script, 20)
        head.drafter(0).read(first.tokens)
        asked = list(first.first_token().rounds(6, 2))
        head.drafter(0).finish(first.tokens)
        second = Reply(head.drafter(0), target, script[:12] + random_tokens(30, 3), 15, reused=12)
        asked += second.first_token().rounds(3, 4)
        assert head.depth == (None if saved.method == "eagle" else 3)
    assert worst(saved, path, asked) < TOLERANCE
    for fault in faults:
        assert worst(saved, path, asked[:8], fault=fault) > 3 * TOLERANCE, fault


def test_the_best_logits_are_finer_than_four_bits(tiny, tmp_path):
    saved = made.vllm_medusa()
    saved.tensors["lm_heads.0.weight"] = (
        np.random.default_rng(0).standard_normal((N_VOCAB, 256), np.float32) / 64
    )
    with opened("medusa", saved.convert(tmp_path, tiny()), tiny()) as (head, target):
        logits, args = Reply(head.drafter(0), target, random_tokens(9, 1), 5).first_token().ask([])
    expected = reference_logits(saved, tiny(), *args)
    errors = np.abs(logits - expected)[np.argsort(-expected)]
    assert errors[: RESCORED // 2].mean() < errors[2 * RESCORED :].mean() / 5


@pytest.fixture(scope="module")
def eagle(tiny, tmp_path_factory):
    saved = made.eagle(kv_heads=2)
    return saved, saved.convert(tmp_path_factory.mktemp("eagle"), tiny())


@pytest.fixture
def two_slots(eagle, tiny):
    with opened("eagle", eagle[1], tiny(), slots=2) as both:
        yield both


def test_the_state_that_a_head_reads_is_the_input_of_the_output_matrix(two_slots, tiny):
    target, tokens = two_slots[1], random_tokens(5, 0)
    expected = states_of(target, tokens)[-1] @ target_matrix(tiny(), "output.weight").T
    assert distance(target.score(tokens, 1)[0], expected) < 0.12  # that matrix is rounded to four bits


def _fresh_logits(head, target, script, length, pending):
    return Reply(head.drafter(0), target, script, length - 1).first_token().ask(pending)[0]


def test_another_slot_lends_its_prefix_and_the_two_stay_apart(two_slots):
    head, target = two_slots
    one, other = random_tokens(60, 1), random_tokens(60, 1)[:25] + random_tokens(35, 2)
    first = Reply(head.drafter(0), target, one, 30).first_token()
    first.ask([])
    second = Reply(head.drafter(1), target, other, 30, reused=25).first_token()
    for _ in zip(first.rounds(5, 1), second.rounds(5, 2), strict=False):
        pass
    found = [(reply, reply.ask([5, 6])[0]) for reply in (first, second)]
    for reply, logits in found:
        assert np.array_equal(logits, _fresh_logits(head, target, reply.script, len(reply.tokens), [5, 6]))


def test_a_prefix_without_states_is_a_gap(eagle, two_slots, tiny):
    head, target = two_slots
    script = random_tokens(40, 1)
    Reply(head.drafter(0), target, script[:4] + random_tokens(9, 2), 10)
    asked = list(Reply(head.drafter(0), target, script, 20, reused=16).first_token().rounds(3, 1))
    assert (
        worst(eagle[0], tiny(), asked, without=range(4, 16)) < TOLERANCE < worst(eagle[0], tiny(), asked) / 3
    )


@pytest.mark.slow
def test_long_prompts_and_long_rests_keep_few_states(eagle, two_slots, tiny):
    head, target = two_slots
    drafter, length = head.drafter(0), KEPT_STATES + 100
    reply = Reply(drafter, target, random_tokens(2 * length + 1, 1), length).first_token()
    assert drafter.unread(reply.tokens, []) <= KEPT_STATES
    assert worst(eagle[0], tiny(), [reply.ask([])]) < TOLERANCE

    # Never told of a token for so long, it has to drop the oldest states.
    for _ in range(length // 4):
        reply.verify(4)
    assert drafter.unread(reply.tokens, []) == KEPT_STATES
    dropped = range(length, 2 * length - KEPT_STATES)
    assert worst(eagle[0], tiny(), [reply.ask([])], without=dropped) < TOLERANCE

    # A prompt that branches off before the kept states loses the one cell at the branch.
    other = Reply(drafter, target, reply.script[:5] + random_tokens(9, 2), 7, reused=5).first_token()
    assert worst(eagle[0], tiny(), [other.ask([1])], without=[4]) < TOLERANCE


@pytest.mark.slow
def test_a_tree_can_outgrow_the_cache(eagle, two_slots, tiny):
    head, target = two_slots
    reply = Reply(head.drafter(0), target, random_tokens(260, 1), 250).first_token()
    for token in range(12):
        reply.ask([token])
    assert head.drafter(0).unread(reply.tokens, [3, 4, 5]) == 2
    assert worst(eagle[0], tiny(), [reply.ask([1, 2]), reply.ask([11, 2])]) < TOLERANCE


@pytest.mark.parametrize("make", [made.original_medusa, made.mlp, made.eagle])
@pytest.mark.slow
def test_limits_cancellation_and_threads(make, tiny, tmp_path):
    saved, script = make(), random_tokens(60, 1)
    path = saved.convert(tmp_path, tiny())
    with opened(saved.method, path, tiny()) as (head, target):
        expected = _fresh_logits(head, target, script, 41, [7])
    with opened(saved.method, path, tiny(), n_threads=2, context_length=45) as (head, target):
        drafter = head.drafter(0)
        reply = Reply(drafter, target, script, 40)
        assert drafter.guess(reply.tokens, [], Spy()) is None  # the token after the last state is unknown
        reply.first_token()
        head.interrupt(True)
        with pytest.raises(CancelledError):
            reply.ask([7])
        head.interrupt(False)
        assert np.array_equal(reply.ask([7])[0], expected)
        assert (drafter.guess(reply.tokens, [7, 8, 9], Spy()) is None) == (head.depth == 3)
        reply.verify(4)
        reply.ask([])
        assert drafter.unread(reply.tokens, [7]) is None
        reply.verify(4)
        assert drafter.guess(reply.tokens, [], Spy()) is None


@pytest.mark.parametrize("make", [made.original_medusa, made.mlp, made.eagle])
def test_a_failure_silences_the_head_for_one_reply(make, tiny, tmp_path, caplog, monkeypatch):
    saved, script = make(), random_tokens(20, 1)
    with opened(saved.method, saved.convert(tmp_path, tiny()), tiny()) as (head, target):
        drafter, expected = head.drafter(0), _fresh_logits(head, target, script, 11, [])
        reply = Reply(drafter, target, script, 10).first_token()
        with monkeypatch.context() as patch:
            patch.setattr(Hook, "ran_out_of_memory", lambda hook: True)
            assert drafter.guess(reply.tokens, [], Spy()) is None
        reply.verify(1)
        assert drafter.unread(reply.tokens, []) is None
        assert caplog.text.count("goes on without it") == 1
        assert np.array_equal(_fresh_logits(head, target, script, 11, []), expected)


def test_knobs_apply_or_get_a_notice(eagle, tiny, caplog):
    saved, path = eagle
    knobs = {"cache_type_k": "q8_0", "cache_type_v": "f32", "rope_freq_base": 50, "rope_freq_scale": 0.5}
    with opened("eagle", path, tiny(), n_batch=7, flash_attn=False, **knobs) as (head, target):
        asked = list(Reply(head.drafter(0), target, random_tokens(40, 1), 20).first_token().rounds(2, 2))
        assert head.describe()["settings"].items() >= {"n_threads": 1, **knobs}.items()
    rope = {"rope_theta": 50, "rope_scaling": {"rope_type": "linear", "factor": 2}}
    assert worst(made.Saved("eagle", saved.config | rope, saved.tensors), tiny(), asked) < TOLERANCE
    assert worst(saved, tiny(), asked) > 3 * TOLERANCE
    assert "no use for the draft's n_batch and flash_attn." in caplog.text
