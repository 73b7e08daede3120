import nextn_models as models
import nextn_reference as reference
import numpy as np
import pytest
from nextn_support import Session, assert_matches, converse, loaded, opened, some_tokens

from localspec.engine.knobs import Knobs
from localspec.errors import EngineError, IncompatibleError, ModelFileError
from localspec.heads import mtp

TOLERANCE = 0.25  # logits spread over about 25; the cache holds half floats
FAULTS = ("late states", "no history", "no feedback")


@pytest.fixture(scope="module")
def gemma(tiny):
    return tiny("gemma4", window=models.WINDOW, **models.SMALL)


@pytest.mark.parametrize(
    ("architecture", "heads", "apart"), [("glm4moe", 1, False), ("glm4moe", 1, True), ("step35", 3, False)]
)
@pytest.mark.slow
def test_mtp_layers_match_the_reference(tmp_path, architecture, heads, apart):
    keys, tensors = models.mtp_model(architecture, heads)
    path = head_path = models.write_gguf(tmp_path / "model.gguf", architecture, keys, tensors)
    if apart:
        head_path = models.write_gguf(
            tmp_path / "mtp.gguf", architecture, keys, models.without_trunk(tensors)
        )
    with opened(mtp, head_path, path) as (target, head):
        assert head.depth == (heads if heads > 1 else None)
        seen, _ = converse(target, head)
    faults = [*FAULTS, *["first head"] * (heads > 1)]
    assert_matches(seen, reference.Mtp(architecture, tensors, heads), TOLERANCE, faults)


def test_the_assistant_matches_the_reference(tmp_path, gemma):
    keys, tensors = models.assistant()
    path = models.write_gguf(tmp_path / "mtp.gguf", "gemma4-assistant", keys, tensors)
    with opened(mtp, path, gemma) as (target, head):
        seen, _ = converse(target, head)
    faults = ("early state", "moving position", "no feedback")
    assert_matches(seen, reference.Assistant(models.weights_of(gemma), tensors), TOLERANCE, faults)


def test_several_heads_guess_no_deeper_than_their_number(tmp_path):
    path = models.write_gguf(tmp_path / "model.gguf", "step35", *models.mtp_model("step35", 2))
    with opened(mtp, path, path) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(5))
        assert session.guess(7) is not None
        assert session.guess(7, 8) is None


def test_layers_inside_the_target_share_its_repacked_weights(tmp_path, monkeypatch):
    path = models.write_gguf(tmp_path / "model.gguf", "glm4moe", *models.mtp_model("glm4moe"), "q4_0")
    with loaded(path, load_mtp=True) as target:
        monkeypatch.delattr("localspec.engine.kernels.binding.Hook")
        head = mtp.open_head(path, target, Knobs())
        assert head.describe()["kernels"]["tensor_types"] == target.hook.paths
        head.close()


def test_the_assistant_takes_the_targets_cache_settings_and_says_so(tmp_path, gemma, caplog):
    path = models.write_gguf(tmp_path / "mtp.gguf", "gemma4-assistant", *models.assistant())
    with opened(mtp, path, gemma, cache_type_k="q8_0", n_threads=2) as (target, head):
        settings = head.describe()["settings"]
        assert (settings["cache_type_k"], settings["n_threads"]) == ("f16", 2)
        assert "shares the target's cache_type_k" in caplog.text
        session = Session(target, head)
        session.start(some_tokens(5))
        target.rollback(3)
        assert session.guess() is None


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"embedding_length_out": 128}, {}, "hidden size 128, and the target 64"),
        ({"attention.head_count_kv": 1}, {}, "key head count of 1, and the target 2"),
        ({"attention.head_count_kv": 3}, {}, "do not divide"),
        ({"attention.head_count": [4]}, {}, "for each layer"),
        (
            {"attention.key_length": 128, "attention.value_length": 128},
            {},
            "head size 128, and the target 64",
        ),
        ({"rope.dimension_count_swa": 64}, {}, "rotates 64"),
        ({"attention.sliding_window_pattern": [False, False]}, {}, "none of its layers"),
        ({"attention.sliding_window_pattern": None}, {}, "which of its layers"),
        ({"attention.sliding_window": 0}, {}, "sliding_window"),
        ({"nextn_predict_layers": 1}, {}, "not all of its layers"),
        ({"nextn_predict_layers": 3}, {}, "layer counts"),
        ({"expert_used_count": 2}, {}, "expert_used_count"),
        ({}, {"output_norm.weight": np.ones(32, np.float16)}, "has the type F16"),
        ({}, {"blk.1.attn_q.weight": None}, "Cannot load.*attn_q"),
        ({}, {"output_norm.weight": np.full(32, np.nan)}, "not numbers"),
    ],
)
def test_a_bad_assistant_is_refused(tmp_path, gemma, keys, tensors, message):
    good_keys, good_tensors = models.assistant()
    path = models.write_gguf(
        tmp_path / "mtp.gguf", "gemma4-assistant", good_keys | keys, good_tensors | tensors
    )
    with loaded(gemma) as target:
        with pytest.raises((IncompatibleError, ModelFileError), match=message):
            mtp.open_head(path, target, Knobs())
        assert target.tap is None
        assert np.isfinite(target.score([5, 6], 1)).all()


def test_an_assistant_for_other_tokens_or_another_architecture_is_refused(tmp_path, tiny, gemma):
    path = models.write_gguf(tmp_path / "mtp.gguf", "gemma4-assistant", *models.assistant(), variant="tokens")
    others = {
        gemma: "another tokenizer",
        tiny("gemma4", pad_vocab=8, **models.SMALL): "vocabulary of 384, and the target 392",
        tiny("gemma3", **models.SMALL): "needs a gemma4 target, not gemma3",
    }
    for target_path, message in others.items():
        with loaded(target_path) as target, pytest.raises(IncompatibleError, match=message):
            mtp.open_head(path, target, Knobs())


def test_layers_that_cannot_run_are_refused(tmp_path, tiny):
    keys, tensors = models.mtp_model("glm4moe")
    whole = models.write_gguf(tmp_path / "whole.gguf", "glm4moe", keys, tensors)
    trunk = {name: values for name, values in tensors.items() if not name.startswith("blk.2.")}
    step_keys, step = models.mtp_model("step35")
    cases = [
        (tiny("llama", **models.SMALL), "holds no MTP layers"),
        (models.write_gguf(tmp_path / "trunk.gguf", "glm4moe", keys, trunk), "holds no MTP layers"),
        (models.write_gguf(tmp_path / "two.gguf", "glm4moe", *models.mtp_model("glm4moe", 2)), "cannot run"),
        (
            models.write_gguf(
                tmp_path / "part.gguf", "step35", step_keys, step | {"blk.2.ffn_up.weight": None}
            ),
            "lacks blk.2.ffn_up",
        ),
    ]
    for path, message in cases:
        with (
            loaded(path, load_mtp=True) as target,
            pytest.raises((IncompatibleError, ModelFileError), match=message),
        ):
            mtp.open_head(path, target, Knobs())

    other = models.write_gguf(tmp_path / "mtp.gguf", "glm4moe", keys | {"expert_count": 1}, tensors)
    with loaded(whole) as target:
        with pytest.raises(EngineError, match="loaded without its MTP layers"):
            mtp.open_head(whole, target, Knobs())
        with pytest.raises(IncompatibleError, match="expert_count 1, and the target 4"):
            mtp.open_head(other, target, Knobs())
        with pytest.raises(IncompatibleError, match="architecture 'step35'"):
            mtp.open_head(tmp_path / "part.gguf", target, Knobs())
