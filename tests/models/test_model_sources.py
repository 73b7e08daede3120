"""Models as the world names and publishes them: addresses, real listings, and other programs' files."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from cli.command_line import localspec
from hf_checkpoints import write_checkpoint
from systems import posix

from localspec import Runner
from localspec.errors import ConfigError, DownloadError, IncompatibleError, InputError, ModelFileError
from localspec.heads import judge
from localspec.models import hub_cache, registry
from localspec.models.fetch import fetch, local_path
from localspec.models.quants import choose_file
from localspec.models.ref import DEFAULT_MODEL, recommended_draft, resolve
from localspec.models.registry import Source
from localspec.models.store import list_models, remove

GPT_OSS = ["gpt-oss-20b-MXFP4.gguf", "eagle3-gpt-oss-20b-Q8_0.gguf", "eagle3-gpt-oss-20b-BF16.gguf"]


def checked(*arguments):
    """What `localspec check --json` prints."""
    done = localspec("check", "--json", *arguments)
    assert done.stdout, done.stderr
    verdict = json.loads(done.stdout)
    assert done.returncode == (0 if verdict["ok"] else 2)
    return verdict


@pytest.mark.parametrize(
    "companion",
    [
        *(f"{kind}-m-Q4_K_M.gguf" for kind in ("eagle3", "EAGLE-3", "dflash", "DFlash2", "dspark", "mtp")),
        *(f"m-{kind}-Q4_K_M.gguf" for kind in ("eagle3", "DFlash", "mmproj", "MTP", "draft", "lora")),
        *("MTP/m-Q8_0-MTP.gguf", "heads/dspark-m-BF16.gguf", "m.imatrix.gguf", "imatrix_unsloth.gguf"),
        "eagle3-m-Q8_0-00001-of-00002.gguf",
    ],
)
@pytest.mark.parametrize("model", ["model-20b-MXFP4.gguf", "model-20b-Q4_K_M.gguf", "model.gguf"])
def test_what_is_published_beside_a_model_is_not_picked(model, companion):
    assert choose_file([companion, model, "README.md"], None, "org/m") == model
    if "Q4_K_M" in model:
        assert choose_file([companion, model], "q4_k_m", "org/m") == model


@pytest.mark.parametrize(
    ("repo", "file"),
    [
        ("org/m-GGUF", "m-MTP-Q4_K_M.gguf"),
        ("org/m-GGUF", "m-Q4_K_M-imatrix.gguf"),
        ("org/m-GGUF", "Beagle3-7B.i1-Q4_K_M.gguf"),
        ("org/m-GGUF", "open-assistant-Q4_K_M.gguf"),
        ("org/m-EAGLE3-GGUF", "eagle3-m-Q4_K_M.gguf"),
    ],
)
def test_a_repositorys_only_subject_is_picked(repo, file):
    assert choose_file([file], None, repo) == choose_file([file], "q4_k_m", repo) == file


def test_a_model_named_after_its_head_is_picked():
    files = ["m-DSpark-MXFP4.gguf", "dspark-m-Q8_0.gguf"]
    assert choose_file(files, None, "org/m-DSpark-GGUF") == files[0]


def test_a_head_never_stands_in_for_its_model(hub, tiny):
    hub.add("org/m", dict.fromkeys(GPT_OSS, tiny()))
    head = fetch(resolve(f"org/m:{GPT_OSS[1]}"))
    assert local_path(resolve("org/m")) is None
    with pytest.raises(DownloadError, match=r"no q8_0 GGUF file.*colon: mxfp4\.$"):
        fetch(resolve("org/m:q8_0"))
    model = fetch(resolve("org/m"))
    assert model.name == GPT_OSS[0]
    listed = {listing.name: listing.path for listing in list_models() if listing.present}
    assert listed == {"org/m:mxfp4": model, f"org/m:{GPT_OSS[1]}": head}


@pytest.mark.parametrize(
    ("spec", "same"),
    [
        ("hf.co/Org/m", "Org/m"),
        ("HF.co/Org/m:latest", "Org/m"),
        ("hf.co/Org/m:Q4_K_M", "Org/m:q4_k_m"),
        ("hf.co/Org/m:i1-IQ4_XS", "Org/m:iq4_xs"),
        ("huggingface.co/Org/m:m-Q8_0.gguf", "Org/m:m-Q8_0.gguf"),
        ("hf:Org/m:Q8_0", "Org/m:q8_0"),
        ("hf://Org/m/sub/m.gguf", "Org/m:sub/m.gguf"),
        ("https://huggingface.co/Org/m/", "Org/m"),
        ("http://www.huggingface.co/Org/m?library=x#files", "Org/m"),
        ("https://huggingface.co/Org/m/tree/main", "Org/m"),
        ("https://huggingface.co/Org/m/tree/main/UD-Q4_K_XL", "Org/m:q4_k_xl"),
        ("https://huggingface.co/Org/m/blob/main/a%20b.gguf", "Org/m:a b.gguf"),
        ("https://huggingface.co/Org/m/resolve/main/sub/m.gguf?download=true", "Org/m:sub/m.gguf"),
        ("https://huggingface.co/Org/m?show_file_info=m.gguf", "Org/m:m.gguf"),
    ],
)
def test_addresses(spec, same):
    assert resolve(spec) == resolve(same)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", "refs%2Fpr%2F3"])
def test_an_address_keeps_its_revision(revision):
    ref = resolve(f"https://huggingface.co/org/m/resolve/{revision}/m.gguf")
    assert ref.gguf == Source("org/m", revision.replace("%2F", "/"), "m.gguf")
    assert resolve(ref.name) == ref
    with pytest.raises(ConfigError, match="conflicts"):
        resolve(ref.name, revision="other")


def test_an_address_is_downloaded_unless_it_is_a_path(hub, tiny, tmp_path):
    hub.add("org/m", {"m-Q8_0.gguf": tiny()})
    assert fetch(resolve("hf.co/org/m:Q8_0")).read_bytes() == tiny().read_bytes()
    folder = write_checkpoint(tmp_path / "hf.co" / "org" / "m")
    assert resolve("hf.co/org/m", base_dir=tmp_path).folder == folder
    assert resolve("hf.co/org/m:f16", base_dir=tmp_path).folder == folder


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("smollm2:135m", r"Did you mean 'smollm2_135m'\?"),
        ("SmolLM2:1.7B", r"Did you mean 'smollm2_1_7b'\?"),
        ("smollm2:360m-instruct-q4_K_M", r"Did you mean 'smollm2_360m:q4_k_m'\?"),
        ("llama3.2:1b-instruct-fp16", r"Did you mean 'llama3_2_1b:f16'\?"),
        ("qwen2.5-coder:7b", r"Did you mean 'qwen2_5_coder_7b'\?"),
        ("qwen2.5-coder:7b-base", r"Did you mean 'qwen2_5_coder_7b_base'\?"),
        ("qwen3:14b", "family are qwen3_8b, qwen3_4b, qwen3_0_6b. Name any other"),
        ("smollm2", "family are smollm2_1_7b, "),
        ("gemma3:4b", "shows the keys. Name any other"),
        ("hf.co/org", "not the address of a model"),
        ("https://huggingface.co/datasets/org/m", "not the address of a model"),
        ("https://huggingface.co/org/m/blob/main/config.json", "not a GGUF file.*org/m"),
        ("hf.co/org/m/resolve/../m.gguf", "not a branch"),
        ("https://example.com/m.gguf", "URL outside Hugging Face"),
    ],
)
def test_hints(spec, message):
    with pytest.raises(ConfigError, match=message):
        resolve(spec)


def give_to_ollama(name, file):
    root, (model, tag) = Path.home() / ".ollama" / "models", name.split(":")
    manifest = root / "manifests" / "registry.ollama.ai" / "library" / model / tag
    for folder in (manifest.parent, root / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{model}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    shutil.copyfile(file, root / "blobs" / f"sha256-{model}")


def header_only(path, architecture, keys=(), tensors=()):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in dict(keys).items():
        (writer.add_array if isinstance(value, list) else writer.add_string)(key, value)
    for rows, name in enumerate(["token_embd.weight", *tensors], 1):
        writer.add_tensor(name, np.zeros((rows, 8), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("name", "architecture", "keys", "tensors", "instead"),
    [
        ("gpt-oss:20b", "gptoss", {}, [], "gpt_oss_20b"),
        ("gemma3:4b-it-q8_0", "gemma3", {}, ["v.blk.0.attn_q.weight"], "ggml-org/gemma-3-4b-it-GGUF"),
        ("gemma3:1b", "gemma3", {}, [], "ggml-org/gemma-3-1b-it-GGUF"),
        ("gemma4:e2b", "gemma4", {}, ["a.conv.weight"], "such as gemma4_e2b."),
        ("gemma4:31b", "gemma4", {"tokenizer.ggml.model": "llama"}, [], "gemma4_a4b or"),
        ("qwen3.5:4b", "qwen35", {}, ["blk.0.ssm_dt"], "such as qwen3_5_4b."),
        ("qwen3.6:35b-a3b", "qwen35moe", {"qwen35moe.ssm.v_head_reordered": "1"}, [], "qwen3_6_a3b"),
        ("gemma3n:e2b", "gemma3n", {}, ["per_layer_token_embd.weight"], "owner/repo"),
        ("qwen3-vl:2b", "qwen3vl", {}, [], "owner/repo"),
        ("lfm2:1b", "lfm2", {}, ["output_norm.weight"], "owner/repo"),
        ("arctic:latest", "bert", {"tokenizer.ggml.precompiled_charsmap": ["A", "Q"]}, [], "owner/repo"),
    ],
)
def test_ollamas_own_forms_are_marked_and_refused(tmp_path, name, architecture, keys, tensors, instead):
    give_to_ollama(name, header_only(tmp_path / "m.gguf", architecture, keys, tensors))
    (listing,) = (listing for listing in list_models() if listing.present)
    assert listing.needs_ollama and instead in listing.problem
    with pytest.raises(ModelFileError, match="needs Ollama") as raised:
        Runner(f"ollama:{name}")
    assert str(raised.value) == listing.problem


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_ordinary_files_of_ollamas_stay_usable(tiny, architecture):
    give_to_ollama("smollm2:135m", tiny(architecture))
    assert [listing.problem for listing in list_models() if listing.present] == [None]
    assert fetch(resolve("ollama:SmolLM2:135M")).is_file()
    with pytest.raises(ConfigError, match="Did you mean 'ollama:smollm2:135m' or 'smollm2_135m'"):
        resolve("smollm2:135m")


@pytest.mark.slow
def test_the_commands_say_that_a_file_needs_ollama(tmp_path):
    give_to_ollama("gpt-oss:20b", header_only(tmp_path / "m.gguf", "gptoss"))
    assert "needs Ollama" in localspec("list").stdout
    verdict = checked("ollama:gpt-oss:20b")
    assert not verdict["ok"] and "gpt_oss_20b" in verdict["reason"] and verdict["drafts_with"] is None
    assert localspec("check", "ollama:gpt-oss:20b").stdout == f"refused: {verdict['reason']}\n"


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"architectures": ["DFlashDraftModel"]}, "DFlash"),
        ({"dflash_config": {"mask_token_id": 3}, "draft_vocab_size": 100}, "DFlash"),
        ({"speculators_model_type": "dflash"}, "DFlash"),
        ({"architectures": ["Qwen3DSparkModel"], "dflash_config": {}}, "DSpark"),
        ({"edit": lambda weights: weights.update({"hidden_norm.weight": np.ones(64)})}, "DFlash"),
    ],
)
@pytest.mark.parametrize("method", ["auto", "eagle3"])
def test_a_dflash_checkpoint_is_refused_by_its_name(tiny, tmp_path, config, kind, method):
    folder = write_checkpoint(tmp_path / "head", "qwen3", **config)
    with pytest.raises(IncompatibleError, match=f"is a {kind} head"):
        Runner(tiny(), speculative_config={"model": str(folder), "method": method})


def test_a_published_dflash_head_is_refused_before_its_weights_come(hub, tiny, tmp_path):
    hub.add("org/head", write_checkpoint(tmp_path / "head", "qwen3", architectures=["DFlashDraftModel"]))
    with pytest.raises(IncompatibleError, match="is a DFlash head"):
        Runner(tiny(), speculative_config={"model": "org/head"})
    assert hub.transfers("model.safetensors") == []
    for draft in ("org/Qwen3-8B-DFlash-b16", header_only(tmp_path / "head.gguf", "dflash")):
        verdict = judge(resolve(tiny()), resolve(draft))
        assert not verdict.ok and "is a DFlash head" in verdict.reason


@pytest.mark.parametrize(
    ("options", "cause"), [({"model_type": "mamba"}, "'mamba'"), ({"tokenizer": "unknown"}, "splits text")]
)
@pytest.mark.slow
def test_check_promises_no_conversion(hub, tmp_path, options, cause):
    folder = write_checkpoint(tmp_path / "m", **options)
    hub.add("org/m", folder)
    unknown = judge(resolve("org/m"), None)
    assert not unknown.known and "only if" in unknown.reason and "pull" not in unknown.reason.lower()
    with pytest.raises(InputError, match=cause):
        fetch(resolve("org/m"))
    assert hub.transfers("model.safetensors") == []
    for name in ("org/m", folder):
        verdict = checked(name)
        assert not verdict["ok"] and cause in verdict["reason"]


@pytest.fixture
def shared(hub, tiny):
    """Two repositories whose file huggingface_hub has moved into its shared store, and that file."""
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for repo in ("org/a", "org/b"):
        hub.add(repo, {"m-Q8_0.gguf": tiny()})
        blob, size = fetch(resolve(repo)).resolve(), tiny().stat().st_size
        assert store.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="ab" * 32, cache_dir=hub_cache.roots()[0], expected_size=size
        )
    return local_path(resolve("org/a")).resolve()


@posix("symbolic links")
def test_removal_frees_a_shared_file_with_its_last_user(shared, tiny, caplog):
    remove(resolve("org/a"))
    assert "`hf cache rm model/org/b` frees" in caplog.text
    assert local_path(resolve("org/b")).read_bytes() == tiny().read_bytes()
    remove(resolve("org/b"))
    assert {path.suffix for path in shared.parent.iterdir()} <= {".lock"}


@posix("symbolic links")
def test_a_shared_store_of_another_version_is_left_with_a_notice(shared, caplog):
    marker = shared.parents[1] / ".huggingface-shared-blobs"
    marker.unlink()
    marker.write_text("2\n")
    for repo in ("org/a", "org/b"):
        remove(resolve(repo))
    assert shared.exists() and str(shared) in caplog.text


def test_the_default_draft_comes_from_a_repository_that_has_it(hub, tiny):
    draft, usual = recommended_draft(resolve(DEFAULT_MODEL)), resolve("smollm2_135m")
    assert draft.gguf.repo != usual.gguf.repo and "Q4_0" in draft.gguf.file
    hub.add(draft.gguf.repo, {draft.gguf.file: tiny()})
    path = fetch(draft)
    assert [listing.name for listing in list_models() if listing.present] == [draft.name]
    assert remove(draft) == [path]


def test_gemma_4_is_under_its_own_licence():
    gemmas = [entry for entry in registry.entries().values() if entry.tokenizer == "gemma4"]
    assert {entry.licence for entry in gemmas} == {"Apache-2.0"}
