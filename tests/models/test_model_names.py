import subprocess
import sys

import pytest
from hf_checkpoints import write_checkpoint
from systems import WINDOWS

from localspec.errors import ConfigError, ModelFileError
from localspec.models import registry
from localspec.models.quants import choose_file, quant_of
from localspec.models.ref import DEFAULT_MODEL, find_by_selector, recommended_draft, resolve


@pytest.fixture
def user_registry(localspec_home):
    localspec_home.mkdir()
    return localspec_home / "models.yaml"


def test_every_bundled_entry_has_its_facts():
    for key, entry in registry.entries().items():
        assert all([entry.architecture, entry.licence, entry.gguf, entry.tokenizer, entry.vocab_size]), key
        assert entry.gguf.file is None or quant_of(entry.gguf.file) == entry.quant, key


@pytest.mark.parametrize(
    ("spec", "name", "quant"),
    [
        ("SmolLM2_1_7B", "smollm2_1_7b", "q4_k_m"),
        ("smollm2_135m:Q8_0", "smollm2_135m", "q8_0"),
        ("smollm2_135m:fp16", "smollm2_135m:f16", "f16"),
        ("primary", "qwen3_6_a3b", "iq3_xxs"),
        ("Some/Repo:UD-Q4_K_XL", "Some/Repo:q4_k_xl", "q4_k_xl"),
        ("Some/Repo", "Some/Repo", None),
        ("Some/Repo:sub/file.gguf", "Some/Repo:sub/file.gguf", None),
    ],
)
def test_names(spec, name, quant):
    ref = resolve(spec)
    assert (ref.name, ref.quant) == (name, quant)
    assert resolve(ref.name) == ref


def test_quant_and_revision_arguments_take_effect():
    assert resolve("smollm2_135m", quant="Q4_0") == resolve("smollm2_135m:q4_0")
    assert resolve("smollm2_135m", revision="v2").safetensors.revision == "v2"
    assert resolve("some/repo", revision="refs/pr/1").gguf.revision == "refs/pr/1"


def test_paths_start_at_the_base_folder(tmp_path):
    name = "a b.gguf" if WINDOWS else "a:b.gguf"
    (tmp_path / name).touch()
    write_checkpoint(tmp_path / "my" / "model")
    assert resolve(name, base_dir=tmp_path).path == tmp_path / name
    folder = resolve("my/model:q4_0", base_dir=tmp_path)
    assert (folder.folder, folder.quant, folder.gguf) == (tmp_path / "my" / "model", "q4_0", None)


@pytest.mark.parametrize(
    ("spec", "options", "error", "message"),
    [
        ("smolm2_135m", {}, ConfigError, "Did you mean 'smollm2_135m'"),
        ("smollm2_135m:q4_km", {}, ConfigError, "Did you mean 'q4_k_m'"),
        ("smollm2_135m:", {}, ConfigError, "Unknown quantisation"),
        ("smollm2_135m:q4_0", {"quant": "q8_0"}, ConfigError, "conflicts"),
        ("mtp_e4b:q4_0", {}, ConfigError, "one quantisation only"),
        ("a/b", {"revision": "../x"}, ConfigError, "not a branch"),
        ("", {}, ConfigError, "not a model name"),
        ("https://example.com/a/b", {}, ConfigError, "is a URL"),
        ("ollama:absent", {}, ConfigError, "Unknown model"),
        ("here.gguf:q4_0", {}, ConfigError, "cannot be chosen"),
        ("here.gguf", {"revision": "main"}, ConfigError, "no revision"),
        ("checkpoint:iq1_s", {}, ConfigError, "cannot be converted to iq1_s"),
        ("gone.gguf", {}, ModelFileError, r"gone\.gguf does not exist"),
        ("models/gone.gguf", {}, ModelFileError, "does not exist"),
        ("./gone", {}, ModelFileError, "does not exist"),
        ("~nobody-at-all/gone", {}, ModelFileError, "does not exist"),
        (".", {}, ModelFileError, r"such as here\.gguf"),
    ],
)
def test_bad_names(tmp_path, spec, options, error, message):
    (tmp_path / "here.gguf").touch()
    write_checkpoint(tmp_path / "checkpoint")
    with pytest.raises(error, match=message):
        resolve(spec, base_dir=tmp_path, **options)


def test_selectors():
    assert find_by_selector("Qwen3.5", "4B", "Q8_0").name == "qwen3_5_4b"
    assert find_by_selector("gemma4", "e2b", "UD-Q4_K_XL").name == "gemma4_e2b_q4"
    assert find_by_selector("smollm2", "1_7b", "q4_0").name == "smollm2_1_7b:q4_0"
    with pytest.raises(ConfigError, match="Did you mean 'gemma4'"):
        find_by_selector("gema4", "e2b", "q8_0")
    with pytest.raises(ConfigError, match=r"It has 1\.7b, 360m, 135m"):
        find_by_selector("smollm2", "9b", "q8_0")


def test_recommended_drafts():
    assert recommended_draft(resolve(f"{DEFAULT_MODEL}:q4_0")).entry.family == "smollm2"
    assert recommended_draft(resolve("smollm2_135m")) is None
    assert recommended_draft(resolve("some/repo")) is None


def test_a_user_adds_and_replaces_entries(user_registry):
    (user_registry.parent / "mine.gguf").touch()
    user_registry.write_text("""
        version: 1
        models:
          Mine: {path: mine.gguf, aliases: [own], draft: "smollm2_135m:q4_0"}
          smollm2_360m: {gguf: {repo: other/repo, file: m-Q5_K_M.gguf}}
    """)
    assert resolve("own").path == user_registry.parent / "mine.gguf"
    assert recommended_draft(resolve("mine")).name == "smollm2_135m:q4_0"
    assert (resolve("smollm2_360m").gguf.repo, resolve("smollm2_360m").quant) == ("other/repo", "q5_k_m")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: [", "line 1: invalid YAML"),
        ("- a", "must be a mapping"),
        ("version: 2\nthings: {}", "reads version 1, not 2"),
        ("models: {a: {pth: x}}", "Did you mean 'path'"),
        ("models: {a: {licence: MIT}}", "needs either"),
        ("models: {a: {gguf: {file: x.gguf}}}", "owner/name"),
        ("models: {a: {path: x, vocab_size: many}}", "vocab_size"),
        ("models: {a/b: {path: x}}", "may only hold"),
    ],
)
def test_a_bad_user_registry_is_named(user_registry, text, message):
    user_registry.write_text(text)
    with pytest.raises(ConfigError, match=rf"models\.yaml.*{message}"):
        resolve(DEFAULT_MODEL)


def test_choosing_among_a_repositorys_files():
    files = ["mmproj-F16.gguf", "m-BF16.gguf", "m.IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf", "m-q4_k_m.gguf", "a.md"]
    files += ["Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "m-Q4_0_8_8.gguf"]
    assert choose_file(files, None) == "m-q4_k_m.gguf"
    assert choose_file(files, "q8_0") == "Q8_0/m-Q8_0-00001-of-00002.gguf"
    assert choose_file(files, "q4_k_xl") == "m-UD-Q4_K_XL.gguf"
    assert choose_file(files, "f16") is None
    assert choose_file(files, "q4_0") is None
    assert choose_file(["only.gguf", "mmproj.gguf"], None) == "only.gguf"


def test_resolving_and_listing_import_nothing_heavy():
    script = (
        "import sys; from localspec.models import fetch, gate, ref, store\n"
        "fetch.local_path(ref.resolve('smollm2_135m')); store.list_models()\n"
        "print(sorted({'llama_cpp', 'huggingface_hub', 'numpy', 'gguf'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
