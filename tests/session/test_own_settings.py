"""A model's own settings are the defaults, and the user's beat them."""

import hashlib
import json
import shutil

import pytest
from cli.command_line import localspec
from hf_checkpoints import write_checkpoint

from localspec import ModelFileError, Runner

HELLO = [{"role": "user", "content": "Hello"}]
ADVISED = {"temperature": 1.3, "top_k": 7, "top_p": 0.95, "min_p": 0.01, "repeat_penalty": 1.4}
KEYS = dict(zip(("temp", "top_k", "top_p", "min_p", "penalty_repeat"), ADVISED.values(), strict=True))


def plain(model):
    return Runner(model, n_threads=1)


def tokens(model, messages=HELLO, **options):
    with plain(model) as runner:
        return runner.chat(messages, **{"seed": 1, "max_tokens": 12, **options}).token_ids


def advised(tiny, **keys):
    return tiny(metadata=tuple((f"general.sampling.{key}", value) for key, value in keys.items()))


@pytest.fixture
def ollama(tiny, tmp_path, monkeypatch):
    def create(**layers):
        listed = []
        (tmp_path / "blobs").mkdir(exist_ok=True)
        for kind, value in {"model": advised(tiny, **KEYS).read_bytes(), **layers}.items():
            data = value if isinstance(value, bytes) else json.dumps(value).encode()
            digest = hashlib.sha256(data).hexdigest()
            (tmp_path / "blobs" / f"sha256-{digest}").write_bytes(data)
            listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (tmp_path / "manifests" / "bot").mkdir(parents=True, exist_ok=True)
        (tmp_path / "manifests" / "bot" / "latest").write_text(json.dumps({"layers": listed}))
        return "ollama:bot"

    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return create


def test_the_files_sampling(tiny):
    assert tokens(advised(tiny, **KEYS)) == tokens(tiny(), **ADVISED) != tokens(tiny())
    assert tokens(advised(tiny, **KEYS), temperature=0.7) == tokens(tiny(), **ADVISED | {"temperature": 0.7})


def test_a_setting_that_cannot_be_used_gets_a_notice(tiny, caplog):
    assert tokens(advised(tiny, top_p=7.0, mirostat=2, xtc_probability=0.0, top_k=3)) == tokens(
        tiny(), top_k=3
    )
    assert len(caplog.messages) == 2 and "top_p" in caplog.text and "mirostat" in caplog.text


@pytest.mark.slow
def test_a_checkpoints_generation_config_is_kept_in_its_conversion(tmp_path, monkeypatch):
    def defaults(model):
        with plain(model) as runner:
            facts = runner.describe()
        return facts["defaults"]["temperature"], facts["defaults"]["top_k"]["value"], facts["target"]["path"]

    new, old = (write_checkpoint(tmp_path / name) for name in ("new", "old"))
    for folder in (new, old):
        (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "top_k": 20}')
    *found, path = defaults(new)
    assert found == [{"value": 0.6, "source": "generation_config.json"}, 20]
    assert defaults(shutil.copy(path, tmp_path))[:2] == ({"value": 0.6, "source": "model file"}, 20)
    monkeypatch.setattr("localspec.models.convert.writer.companion_metadata", lambda *_: {})
    assert list(defaults(old)[:2]) == found


@pytest.mark.slow
def test_a_modelfile(tiny, ollama):
    examples = [{"role": "user", "content": "Ahoy"}, {"role": "assistant", "content": "Arr"}]
    parameters = {"temperature": 0.9, "num_predict": 5, "num_ctx": 512, "seed": 4, "num_gpu": 3}
    name = ollama(system=b"Be a pirate.", params=parameters, messages=examples)
    same = ADVISED | {"temperature": 0.9, "max_tokens": 5, "seed": 4}
    with plain(name) as runner:
        assert runner.chat(HELLO).token_ids == tokens(tiny(), examples + HELLO, system="Be a pirate.", **same)
        assert runner.chat(HELLO, system="No.").token_ids == tokens(
            tiny(), examples + HELLO, system="No.", **same
        )
        assert len(runner.generate("Hello", ignore_eos=True).token_ids) == 5
    shown = [line.split(None, 2) for line in localspec("show", name, "--top-k", 2).stdout.splitlines()]
    for row in ("context_length 512 Modelfile", "top_k 2 user", "top_p 0.95 model file", "seed 4 Modelfile"):
        assert row.split(None, 2) in shown


@pytest.mark.parametrize(("layers", "cause"), [({"adapter": b"x"}, "LoRA"), ({"params": b"{"}, "Modelfile")])
def test_a_modelfile_that_cannot_be_followed_is_refused(ollama, layers, cause):
    with pytest.raises(ModelFileError, match=cause):
        plain(ollama(**layers))
