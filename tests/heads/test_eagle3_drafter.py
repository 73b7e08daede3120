import nextn_models as models
import nextn_reference as reference
import numpy as np
import pytest
from nextn_models import IDS
from nextn_support import Session, assert_matches, converse, distance, loaded, opened, some_tokens

from localspec.engine.knobs import Knobs
from localspec.engine.protocol import Part
from localspec.errors import CancelledError, IncompatibleError, ModelFileError
from localspec.gguf_header import read_header
from localspec.heads import eagle3
from localspec.heads.eagle3 import convert
from localspec.heads.published import HeadCheckpoint

TOLERANCE = 1.0  # logits spread over about 25; the head's weights and activations have 8 bits
FAULTS = ("late states", "no history", "no feedback", "other layers", "other residual", "other rotation")


@pytest.fixture(scope="module")
def target_path(tiny):
    return tiny("llama", n_layer=models.LAYERS, **models.SMALL)


def converted(folder, target_path, config, tensors):
    convert(
        HeadCheckpoint(models.write_checkpoint(folder / "head", config, tensors)),
        target_path,
        folder / "head.gguf",
    )
    return folder / "head.gguf"


@pytest.fixture(scope="module")
def head_path(tmp_path_factory, target_path):
    return converted(tmp_path_factory.mktemp("eagle3"), target_path, *models.eagle3_checkpoint())


@pytest.fixture(scope="module")
def published(target_path):
    return reference.Eagle3(models.weights_of(target_path), *models.eagle3_checkpoint(), [2, 3, 3])


@pytest.mark.parametrize(
    ("layout", "options", "layers"),
    [
        ("safeailab", {}, [2, 3, 3]),
        ("specforge", {"output": "none"}, [1, 3, 4]),
        ("speculators", {"output": "full", "embeddings": True, "width": 96}, [1, 3, 5]),
    ],
)
@pytest.mark.slow
def test_each_layout_matches_the_reference(tmp_path, target_path, layout, options, layers):
    config, tensors = models.eagle3_checkpoint(layout, **options)
    path = converted(tmp_path, target_path, config, tensors)
    assert {tensor.type for tensor in read_header(path).tensors if len(tensor.shape) == 2} == {"Q8_0"}
    with opened(eagle3, path, target_path) as (target, head):
        seen, _ = converse(target, head)
    assert_matches(
        seen, reference.Eagle3(models.weights_of(target_path), config, tensors, layers), TOLERANCE, FAULTS
    )


def test_a_prefix_without_states_is_passed_over(target_path, head_path, published):
    with opened(eagle3, head_path, target_path) as (target, head):
        first, second = Session(target, head, 0), Session(target, head, 1)
        prompt = some_tokens(30)
        first.start(prompt[:20])
        second.start([*prompt[:6], 4])
        target.share(0, 1, 20)
        second.start(prompt)
        logits = second.guess(9)
    have = [*range(6), *range(20, 30)]
    assert distance(logits, published.logits(second.tokens, [9], positions=have)) < TOLERANCE


def test_a_long_backlog_keeps_its_newest_states(target_path, head_path, published, monkeypatch):
    monkeypatch.setattr("localspec.heads.on_llama.KEPT_BYTES", 10 * 3 * models.WIDTH * 4)
    with opened(eagle3, head_path, target_path) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(30), read=False)
        session.verify([7, 8])
        assert session.drafter.unread(session.tokens, []) == 10
        logits = session.guess()
    assert distance(logits, published.logits(session.tokens, [], positions=range(23, 33))) < TOLERANCE


def test_a_full_context_starts_again_from_the_newest_rows(target_path, head_path, published):
    with opened(eagle3, head_path, target_path, context_length=16) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(15))
        assert distance(session.guess(7), published.logits(session.tokens, [7])) < TOLERANCE
        session.verify([7, 8])
        assert (
            distance(session.guess(9), published.logits(session.tokens, [9], positions=range(10, 18)))
            < TOLERANCE
        )
        assert session.guess(*range(4, 13)) is None


def test_a_round_reads_only_what_is_new(target_path, head_path):
    with opened(eagle3, head_path, target_path) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(20))
        assert session.drafter.unread(session.tokens, []) == 1
        session.guess(7, 8)
        assert [session.drafter.unread(session.tokens, path) for path in ([7, 8, 9], [7, 5], [5, 6])] == [
            1,
            1,
            2,
        ]
        session.verify([7, 8])
        assert session.drafter.unread(session.tokens, []) == 3
        assert session.drafter.unread([*session.tokens, 4], []) is None


def test_a_cancelled_guess_leaves_no_trace(target_path, head_path, published):
    with opened(eagle3, head_path, target_path) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(40), read=False)
        for path in ((), (7, 8), (9,), (7, 8, 9)):
            head.interrupt()
            with pytest.raises(CancelledError):
                session.guess(*path)
            head.interrupt(False)
            assert distance(session.guess(*path), published.logits(session.tokens, path)) < TOLERANCE


def test_a_failure_silences_the_head_for_one_reply(target_path, head_path, caplog):
    with opened(eagle3, head_path, target_path) as (target, head):
        session = Session(target, head)
        session.start(some_tokens(5))
        session.drafter.absorb(4, np.ones((1, 7), np.float32))
        assert session.guess() is None
        assert "eagle3 head failed" in caplog.text
        session.verify([7])
        assert session.drafter.unread(session.tokens, []) is None
        session.start(some_tokens(5, seed=1))
        assert session.guess() is not None


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"target_hidden_size": 128}, {}, "hidden size of 128, but .* has 64"),
        ({"vocab_size": 32000}, {}, "vocabulary size of 32000, but .* has 384"),
        ({IDS: [2, 3, 6]}, {}, "layer 6, and the target has 6 layers"),
        ({IDS: [-1, 3, 4]}, {}, "layer -1"),
        ({"eagle_config": {IDS: [1, 2, 5]}}, {}, "layer 6"),
        ({IDS: [1, 2]}, {}, "three whole numbers"),
        ({IDS: "1,2,3"}, {}, "three whole numbers"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers is 2"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"num_attention_heads": 3}, {}, "attention heads"),
        ({"rope_scaling": {"type": "dynamic"}}, {}, "rope scaling"),
        ({}, {"fc.weight": np.ones((64, 128), np.float32)}, "not three states"),
        ({}, {"fc.bias": np.ones(64, np.float32)}, "fc.bias"),
        ({}, {"mask_hidden": np.ones(64, np.float32)}, "no place for its tensor mask_hidden"),
        ({}, {"midlayer.hidden_norm.weight": None}, "lacks the tensor midlayer.hidden_norm"),
        ({}, {"d2t": np.full(256, 200)}, "d2t does not lead"),
        ({}, {"d2t": -np.arange(256)}, "d2t does not lead"),
        ({}, {"d2t": None}, "vocabulary size of 256"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, target_path, config, tensors, message):
    good_config, good_tensors = models.eagle3_checkpoint()
    with pytest.raises((IncompatibleError, ModelFileError), match=message):
        converted(tmp_path, target_path, good_config | config, good_tensors | tensors)
    assert not (tmp_path / "head.gguf").exists()


def written_head(path, keys=(), tensors=()):
    """A file such as llama.cpp's own converter writes, with a tokenizer."""
    net = models.new_net(1)
    queries, width = models.HEADS * models.SIZE, models.WIDTH
    shapes = {"q": (queries, 2 * width), "k": (queries // 2, 2 * width), "v": (queries // 2, 2 * width)}
    shapes = {f"attn_{part}": shape for part, shape in (shapes | {"output": (width, queries)}).items()}
    for name, shape in (
        shapes | {"ffn_gate": (128, width), "ffn_up": (128, width), "ffn_down": (width, 128)}
    ).items():
        net.matrix(f"blk.0.{name}", *shape)
    for name in ("blk.0.attn_norm", "blk.0.attn_norm_2", "blk.0.ffn_norm", "output_norm"):
        net.norm(name)
    net.matrix("fc", width, 3 * width)
    net.matrix("output", 100, width)
    net.keys |= {"block_count": 1, "target_layers": [0, 1, 1], "target_hidden_size": width}
    return models.write_gguf(
        path, "eagle3", net.keys | dict(keys), net.tensors | {"d2t": np.arange(100)} | dict(tensors)
    )


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"target_layers": [0, 1, 6]}, {}, "layer 6, and the target has 6 layers"),
        ({"target_layers": [0, 1, 700]}, {}, "layer 700"),
        ({"target_layers": [0.0, 1.0, 2.0]}, {}, "layer 0.0"),
        ({"target_layers": None}, {}, "three layers"),
        ({"target_hidden_size": 128}, {}, "hidden size 128, and the target 64"),
        ({"embedding_length": 128}, {}, "has no token_embd"),
        ({"embedding_length_out": 128}, {}, "widths differ"),
        ({"block_count": 2}, {}, "exactly one layer"),
        ({"block_count": 0}, {}, "block_count"),
        ({"attention.value_length": 16}, {}, "disagree"),
        ({"rope.dimension_count": 64}, {}, "rotates 64"),
        ({"rope.scaling.type": "other"}, {}, "rope.scaling.type"),
        ({"attention.causal": False}, {}, "attention.causal"),
        ({}, {"d2t": np.arange(100, dtype=np.int32)}, "64-bit"),
        ({}, {"d2t": np.arange(100) + 300}, "distinct ids"),
        ({}, {"d2t": np.arange(100) - 1}, "distinct ids"),
        ({}, {"d2t": np.arange(99)}, "Cannot load"),
        ({}, {"output.weight": None}, "own output matrix"),
        ({}, {"token_embd.weight": np.ones((100, 64))}, "fewer than 384"),
        ({}, {"fc.weight": np.ones((64, 192), np.int32)}, "type I32"),
        ({}, {"fc.weight": None}, "Cannot load"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, target_path, keys, tensors, message):
    with loaded(target_path) as target:
        with pytest.raises((IncompatibleError, ModelFileError), match=message):
            eagle3.open_head(written_head(tmp_path / "head.gguf", keys, tensors), target, Knobs())
        assert target.tap is None
        assert np.isfinite(target.score([5, 6], 1)).all()


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gemma3", "phi3"])
def test_a_target_without_layer_inputs_is_refused(tmp_path, tiny, architecture):
    path = tiny(architecture, n_embd=models.WIDTH)
    with loaded(path) as target, pytest.raises(IncompatibleError, match=f"is a {architecture} model"):
        eagle3.open_head(written_head(tmp_path / "head.gguf"), target, Knobs())
    with pytest.raises(IncompatibleError, match=f"is a {architecture} model"):
        converted(tmp_path, path, *models.eagle3_checkpoint())


@pytest.mark.parametrize(
    ("architecture", "layers"),
    [
        ("llama", [0, 1, 1]),
        ("qwen3", [0, 1, 1]),
        ("qwen3moe", [0, 1, 1]),
        ("gemma4", [1, 2, 3]),
        ("gpt-oss", [0, 1, 2]),
    ],
)
def test_a_tap_leaves_the_targets_logits_alone(tmp_path, tiny, architecture, layers):
    def passes(target):
        target.rollback(0)
        parts = (Part(0, some_tokens(70), 1), Part(0, [5], 1), Part(0, some_tokens(6), 6))
        return [
            (scored.logits.tobytes(), scored.states)
            for part in parts
            for scored in target.score_parts([part])
        ]

    with loaded(tiny(architecture, quant="q8_0", **models.SMALL)) as target:
        plain = passes(target)
        head = eagle3.open_head(
            written_head(tmp_path / "head.gguf", {"target_layers": layers}), target, Knobs()
        )
        tapped = passes(target)
        head.close()
    assert [logits for logits, _ in tapped] == [logits for logits, _ in plain]
    assert [states.shape for _, states in tapped] == [(rows, 3 * models.WIDTH) for rows in (70, 1, 6)]


@pytest.mark.parametrize(
    "knobs", [{"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, {"flash_attn": False}, {"n_batch": 7}]
)
def test_the_drafts_knobs_apply_to_the_head(target_path, head_path, published, knobs):
    with opened(eagle3, head_path, target_path, **knobs) as (target, head):
        assert knobs.items() <= head.describe()["settings"].items()
        session = Session(target, head)
        session.start(some_tokens(20), read=False)
        assert distance(session.guess(7), published.logits(session.tokens, [7])) < TOLERANCE
