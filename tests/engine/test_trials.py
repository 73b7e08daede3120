"""No model file reaches a native abort: the trial, its child process, and its memory of passes."""

import itertools
import os
import shutil
import signal
import struct
import sys
import time
from functools import partial

import damaged_models
import gguf
import psutil
import pytest
from fuzzing import fuzz, mutate_bytes

from localspec import LocalSpecError, ModelFileError, Runner, gguf_header
from localspec.config.settings import ModelSettings, SpeculativeSettings
from localspec.engine.isolation import child, trial
from localspec.engine.llama import probe
from localspec.engine.llama.quantize import quantize
from localspec.engine.tokenizer.standalone import Tokenizer
from localspec.gguf_header import Array, read_header
from localspec.models.ref import resolve

PYTHON = sys.executable
SMALL = damaged_models.SMALL
linux = pytest.mark.skipif(sys.platform != "linux", reason="a frozen app forks only on Linux")


@pytest.fixture
def frozen(monkeypatch):
    """As a frozen app, which has no Python to start. Where it forks, its children also start quickly."""
    if sys.platform == "linux":
        child.end_idle()
        monkeypatch.setattr(sys, "frozen", True, raising=False)
        monkeypatch.setattr(sys, "executable", "/no/such/app")


@pytest.fixture
def calls(monkeypatch):
    """The functions that were run in children, with no trial remembered so far."""
    made, call = [], child.call
    monkeypatch.delenv(trial.FOLDER_VARIABLE)
    monkeypatch.setattr(child, "call", lambda f, *rest, **more: (made.append(f), call(f, *rest, **more))[1])
    return made


def edited(source, path, values=(), types=()):
    shutil.copy(source, path)
    reader = gguf.GGUFReader(path, "r+")
    for key, value in dict(values).items():
        reader.fields[key].parts[-1][:] = list(value) if isinstance(value, bytes) else value
    for tensor in reader.tensors:
        if tensor.name in dict(types):
            tensor.field.parts[4][0] = gguf.GGMLQuantizationType[dict(types)[tensor.name]]
    reader.data.flush()
    return path


def refused(start, path):
    with pytest.raises(ModelFileError, match="in a trial") as caught:
        start()
    message = str(caught.value)
    assert message.startswith(str(path)) and len(message) < len(str(path)) + 350 and "\n" not in message
    return message


@pytest.mark.parametrize(
    ("arch", "values", "types"),
    [
        ("llama", {}, {"blk.1.ffn_up.weight": "I32"}),
        ("llama", {}, {"output_norm.weight": "I32"}),
        ("qwen3moe", {"qwen3moe.expert_used_count": 0}, {}),
        ("qwen3moe", {"qwen3moe.expert_used_count": 5}, {}),
    ],
)
def test_what_llama_cpp_cannot_run_is_a_short_error(tiny, tmp_path, frozen, arch, values, types):
    with pytest.raises(LocalSpecError, match=r"bad\.gguf"):
        Runner(edited(tiny(arch, **SMALL), tmp_path / "bad.gguf", values, types), n_threads=1)


@pytest.mark.slow
def test_a_new_python_tries_a_draft(tiny, tmp_path):
    bad = edited(tiny("qwen3moe", **SMALL), tmp_path / "bad.gguf", {"qwen3moe.expert_used_count": 0})
    assert "n_expert_used" in refused(lambda: Runner(tiny(**SMALL), speculative_config={"model": bad}), bad)


def test_a_damaged_draft_that_nobody_asked_for_is_left_out(tiny, tmp_path, frozen, monkeypatch, caplog):
    bad = edited(tiny("qwen3moe", **SMALL), tmp_path / "bad.gguf", {"qwen3moe.expert_used_count": 0})
    recommended = ModelSettings(ref=resolve(str(bad)))
    monkeypatch.setattr(SpeculativeSettings, "draft_for", lambda *_: recommended)
    with Runner(tiny(**SMALL), speculative_config={"method": "auto"}, n_threads=1) as runner:
        assert runner.describe()["draft"] is None and "in a trial" in caplog.text


@linux
def test_a_head_is_tried_beside_its_target(frozen, calls, monkeypatch):
    """A fork carries the fault into the child. It is met only once the head drafts."""
    head, target = (
        damaged_models.RECORDED / name for name in ("stored/eagle3.head.gguf", "inputs/target.gguf")
    )
    monkeypatch.setattr("localspec.engine.heads.context.HeadContext.inputs", lambda *_: os.abort())
    refused(lambda: Runner(target, speculative_config={"model": head}, n_threads=1), head)


@linux
def test_a_tokenizer_is_tried_alone_and_in_a_model(tiny, frozen, calls, monkeypatch):
    monkeypatch.setattr("localspec.engine.tokenizer.splitter.Splitter.tokens", lambda *_, **__: os.abort())
    refused(lambda: Tokenizer(tiny(**SMALL)), tiny(**SMALL))
    refused(lambda: Runner(tiny(**SMALL)), tiny(**SMALL))


def test_the_trials_text_has_every_byte_of_utf8():
    assert set("".join(trial.TEXTS).encode()) == set(range(0xF5)) - {0xC0, 0xC1}


@pytest.mark.slow
def test_a_pass_is_remembered_for_the_header_and_the_graph(tiny, tmp_path, calls, localspec_home):
    def tried(path, **knobs):
        before = len(calls)
        Runner(path, n_threads=1, **knobs).close()
        return len(calls) - before

    assert tried(tiny(**SMALL)) == 1 and len(list(localspec_home.glob("selftest/v1/*-trial"))) == 1
    assert tried(tiny(**SMALL), context_length=100) == tried(tiny(**SMALL, seed=3)) == 0
    assert tried(tiny(**SMALL), cache_type_k="q8_0") == 1
    assert tried(edited(tiny(**SMALL), tmp_path / "other.gguf", {"llama.rope.freq_base": 9.0})) == 1


def test_without_storage_a_file_is_tried_once(tiny, tmp_path, calls, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LOCALSPEC_HOME", str(tmp_path / "file"))
    for _ in range(2):
        Runner(tiny(**SMALL), n_threads=1).close()
    assert len(calls) == 1


def test_a_hang_and_ctrl_c_end_the_child(frozen):
    def interrupt():
        raise KeyboardInterrupt

    before = psutil.Process().children()
    with pytest.raises(child.Died, match="no answer"):
        child.call(time.sleep, 600, seconds=0.1)
    with pytest.raises(KeyboardInterrupt):
        child.call(time.sleep, 600, tick=interrupt)
    assert psutil.Process().children() == before


def test_a_child_that_died_while_it_waited_is_not_held_against_the_next_call(monkeypatch):
    child.call(abs, 1, reuse=True)
    child._idle[-1].process.send_signal(signal.SIGTERM)
    monkeypatch.setattr(child, "LINGER_SECONDS", 0)
    child.call(abs, 1, reuse=True)
    deadline = time.monotonic() + 60
    while child._idle and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not child._idle


@linux
@pytest.mark.parametrize("platform", ["linux", "darwin"])
@pytest.mark.slow
def test_a_frozen_app_quantises_and_survives(tiny, tmp_path, monkeypatch, frozen, platform):
    """Away from Linux the app is started again. This one prints first, and must get no further than us."""
    app = tmp_path / "app"
    app.write_text(
        f"#!{PYTHON}\nprint('hello', flush=True)\nimport localspec\nopen({str(app)!r} + '.ran', 'w')"
    )
    app.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(app))
    monkeypatch.setattr(child, "_CAN_FORK", platform == "linux")
    quantize(tiny(**SMALL), tmp_path / "out.gguf", "q8_0", lambda _: None)
    assert "Q8_0" in {tensor.type for tensor in read_header(tmp_path / "out.gguf").tensors}
    bad = edited(tiny("qwen3moe", **SMALL), tmp_path / "bad.gguf", {"qwen3moe.expert_used_count": 0})
    refused(lambda: Runner(bad), bad)
    assert not (tmp_path / "app.ran").exists()


def test_a_program_that_cannot_start_a_child_still_loads(tiny, monkeypatch, calls, caplog):
    child.end_idle()
    monkeypatch.setattr(sys, "executable", "")
    monkeypatch.setattr(child, "_CAN_FORK", False)
    Runner(tiny(**SMALL), n_threads=1).close()
    assert ["without a trial" in message for message in caplog.messages] == [True]


def test_the_gates_stand_ins_survive_every_architecture_and_tokenizer():
    """They are loaded in this process, with these strings from a stranger's file."""
    known = [
        probe.traits(name) for name in (*gguf.MODEL_ARCH_NAMES.values(), "", "llama\0", "%s%n", "é" * 9999)
    ]
    assert sum(map(bool, known)) > 100
    for model in ("none", "no_vocab", "llama", "bert", "gpt2", "t5", "rwkv", "plamo2", "gemma4", "", True):
        for pre in ("default", "llama3", "", True):
            for adds in (True, "yes"):
                keys = {"model": model, "pre": pre, "add_bos_token": adds, "add_eos_token": adds}
                found = probe.added_tokens({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
                assert found is None or len(found) == 2


def test_headers_past_the_limits_are_refused(tmp_path, monkeypatch):
    start = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + struct.pack("<Q", 21) + b"tokenizer.ggml.tokens"
    for name, data in {
        "tensors or keys": b"GGUF" + struct.pack("<IQQ", 3, gguf_header.MAX_ENTRIES + 1, 0),
        "2,000,000 tokens": start + struct.pack("<IIQ", 9, 8, gguf_header.MAX_TOKENS + 1),
        "does not end": start + struct.pack("<IQ", 8, gguf_header.MAX_BYTES),
    }.items():
        with (tmp_path / name).open("wb") as file:
            file.write(data)
            file.truncate(2 * gguf_header.MAX_BYTES)
        with pytest.raises(ModelFileError, match=f"damaged: .*{name}"):
            read_header(tmp_path / name)


def test_fuzz_gguf_header(tiny, tmp_path):
    data, start = tiny(**SMALL).read_bytes(), gguf.GGUFReader(tiny(**SMALL)).data_offset

    def case(rng):
        path = tmp_path / f"{rng.getrandbits(64):x}"
        path.write_bytes(mutate_bytes(rng, data, within=rng.choice((64, 1024, start))))
        try:
            found = read_header(path)
            assert all(
                len(each.read()) == len(each) for each in found.metadata.values() if type(each) is Array
            )
            for tensor, (_, offset) in zip(found.tensors, found.places, strict=True):
                assert offset + tensor.n_bytes <= path.stat().st_size
        finally:
            path.unlink()

    fuzz(case, 300, allowed=(ModelFileError,))


@pytest.mark.slow
def test_fuzz_model_files(tmp_path, frozen):
    models = damaged_models.originals(tmp_path)
    fuzz(lambda rng: damaged_models.run_one(rng, models, tmp_path), 25, allowed=(LocalSpecError,))


def test_time_in_which_the_process_stood_still_is_not_counted(monkeypatch):
    monkeypatch.setattr(time, "monotonic", partial(next, itertools.count(step=3600)))
    child.call(time.sleep, 0.5, seconds=60)


def test_a_refusal_ends_the_child_which_may_still_hold_the_file(tmp_path):
    """Windows would not let the user delete or replace it."""
    child.end_idle()
    before = set(psutil.Process().children())
    child.call(abs, 1, reuse=True)
    (helper,) = set(psutil.Process().children()) - before
    with pytest.raises(ModelFileError):
        child.call(read_header, tmp_path / "none.gguf", reuse=True)
    assert not helper.is_running()


def test_an_error_of_the_progress_callback_is_not_a_child_that_cannot_start(monkeypatch):
    def tick():
        raise OSError("No space left")

    monkeypatch.setattr(child, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(child, "_CAN_FORK", False)
    with pytest.raises(OSError, match="No space left"):
        child.call(abs, 1, tick=tick)
