"""`auto` takes the head that comes with a model, and loses nothing but speed to one that is unfit."""

import shutil
import subprocess
import sys

import nextn_models as models
import pytest

from localspec import Runner
from localspec.errors import IncompatibleError

pytestmark = pytest.mark.slow


@pytest.fixture
def gemma(tiny, tmp_path):
    (tmp_path / "repo" / "Q8").mkdir(parents=True)
    made = tiny("gemma4", window=models.WINDOW, quant="q8_0", **models.SMALL)
    return shutil.copyfile(made, tmp_path / "repo" / "Q8" / "gemma-Q8_0.gguf")


def write_assistant(path, keys=(), tensors=()):
    path.parent.mkdir(exist_ok=True)
    good_keys, good_tensors = models.assistant()
    return models.write_gguf(path, "gemma4-assistant", good_keys | dict(keys), good_tensors | dict(tensors))


def head_of(model, **config):
    """The file of the head in use, after a check that the reply is the plain one."""
    digests = set()
    for speculative in (config, {"method": "none"}):
        with Runner(model, speculative_config=speculative, n_threads=1) as runner:
            digests.add(runner.generate("Hello world", max_tokens=12, temperature=0).logits_digest)
            if speculative is config:
                head = runner.describe().get("head")
    assert len(digests) == 1
    return head and head["path"]


def test_a_hybrids_own_layers_draft_only_when_rollback_is_asked_for(tmp_path, caplog):
    path = models.write_gguf(tmp_path / "model.gguf", "qwen35", *models.qwen35_with_mtp())
    assert head_of(path, hybrid="rollback") == str(path)
    assert not caplog.text
    assert not head_of(path)
    assert "runs plainly unless --hybrid rollback" in caplog.text


@pytest.mark.parametrize("place", ["Q8/mtp-gemma.gguf", "Gemma-Assistant.GGUF", "MTP/gemma-MTP.gguf"])
def test_a_head_beside_the_file_is_found(gemma, place):
    write_assistant(gemma.with_name("mtp-gemma-Q8_0.gguf"), {"embedding_length_out": 128})  # another model's
    gemma.with_name("mtp-damaged.gguf").write_bytes(b"GGUF")
    assert not head_of(gemma)
    head = write_assistant(gemma.parents[1] / place)
    assert head_of(gemma) == str(head)


def test_a_head_that_fails_to_load_costs_a_notice(gemma, caplog):
    write_assistant(gemma.with_name("mtp-gemma.gguf"), tensors={"blk.1.attn_q.weight": None})
    assert not head_of(gemma)
    assert "attn_q" in caplog.text


@pytest.mark.parametrize("pull", [False, True])
def test_the_head_in_a_repository_comes_with_its_model(hub, gemma, pull):
    write_assistant(gemma.parents[1] / "mtp-gemma.gguf")
    hub.add("org/gemma-GGUF", gemma.parents[1])
    if pull:
        subprocess.run([sys.executable, "-m", "localspec", "pull", "org/gemma-GGUF:Q8_0"], check=True)
        hub.repos.clear()
    assert head_of("org/gemma-GGUF:Q8_0").endswith("mtp-gemma.gguf")


def test_a_head_of_another_size_is_refused_before_any_download(hub, gemma):
    for target in ("gemma4_e4b", gemma):
        with pytest.raises(IncompatibleError, match="hidden size 1536"):
            Runner(target, speculative_config={"model": "mtp_e2b"})
    assert not hub.requests
