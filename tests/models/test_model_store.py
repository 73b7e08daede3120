import json
import shutil
from pathlib import Path

import pytest
from hf_checkpoints import write_checkpoint
from tiny import write_model

from localspec.errors import DownloadError, InputError
from localspec.models import registry
from localspec.models.fetch import fetch, local_path
from localspec.models.ref import resolve
from localspec.models.store import list_models, remove


def present():
    return {listing.name: listing for listing in list_models() if listing.present}


def large_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 50_000]


@pytest.fixture
def foreign(tiny):
    """One model each in LM Studio and Ollama, among files that are not models."""
    folder = Path.home() / ".lmstudio" / "models" / "org" / "repo"
    first = write_model(folder / "m.gguf", shards=3)
    shutil.copyfile(tiny(), folder / "mmproj-F16.gguf")

    ollama = Path.home() / ".ollama" / "models"
    manifests = ollama / "manifests" / "registry.ollama.ai" / "library" / "tiny"
    for needed in (manifests, ollama / "blobs"):
        needed.mkdir(parents=True)
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{kind}"}
        for kind in ("template", "model")
    ]
    (manifests / "latest").write_text(json.dumps({"layers": layers}))
    (manifests / "broken").write_text("{")
    (ollama / "blobs" / "sha256-template").write_text("{{ .Prompt }}")
    blob = shutil.copyfile(tiny(), ollama / "blobs" / "sha256-model")
    return {f"lmstudio:org/repo/{first.name}": first, "ollama:tiny:latest": blob}


def test_a_fresh_machine_lists_the_registry():
    listings = {listing.name: listing for listing in list_models()}
    assert list(listings) == list(registry.entries())
    assert present() == {}
    qwen = listings["qwen3_8b"]
    assert (qwen.architecture, qwen.licence, qwen.entry.draft) == ("qwen3", "Apache-2.0", "qwen3_0_6b")
    assert qwen.size_bytes == pytest.approx(5e9, rel=0.1)


def test_everything_present_is_listed_by_a_name_that_resolves(hub, tiny, tmp_path, foreign):
    source = resolve("qwen3_8b").gguf
    hub.add(source.repo, {source.file: tiny()})
    hub.add("org/m", {"m-Q8_0.gguf": tiny(), "odd.gguf": tiny("qwen2")})
    folder = write_checkpoint(tmp_path / "mine")
    hub.add(resolve("smollm2_135m").safetensors.repo, folder)
    origins = {"qwen3_8b": "registry", "org/m:q8_0": "hub", "org/m:odd.gguf": "hub"}
    origins |= {"smollm2_135m:f16": "converted", f"{folder}:f16": "converted"}
    paths = {name: fetch(resolve(name)) for name in origins} | foreign
    origins |= {name: name.partition(":")[0] for name in foreign}
    hub.requests.clear()

    listings = present()
    assert {name: listing.origin for name, listing in listings.items()} == origins
    for name, listing in listings.items():
        assert listing.path == paths[name] == fetch(resolve(name))
    assert listings["qwen3_8b"].size_bytes == tiny().stat().st_size
    assert listings["org/m:odd.gguf"].architecture == "qwen2"
    assert listings["smollm2_135m:f16"].licence == "Apache-2.0"
    assert resolve("ollama:tiny").path == foreign["ollama:tiny:latest"]
    assert hub.requests == []


def test_moved_folders_of_other_programs_are_found(foreign, tmp_path, monkeypatch):
    (Path.home() / ".ollama" / "models").rename(tmp_path / "ollama")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    (Path.home() / ".lmstudio" / "models").rename(tmp_path / "studio")
    settings = {"downloadsFolder": str(tmp_path / "studio")}
    (Path.home() / ".lmstudio" / "settings.json").write_text(json.dumps(settings))
    assert set(present()) == set(foreign)


def test_a_damaged_file_is_listed_with_its_problem(foreign):
    foreign["ollama:tiny:latest"].write_bytes(b"GGUF")
    assert "cut short" in present()["ollama:tiny:latest"].problem


def test_files_of_others_are_never_removed(foreign, tmp_path, localspec_home):
    own = write_model(localspec_home / "own.gguf")
    (localspec_home / "models.yaml").write_text("models: {own: {path: own.gguf}}")
    for spec in (*foreign, *foreign.values(), own, "own"):
        with pytest.raises(InputError):
            remove(resolve(spec))
    assert all(path.exists() for path in (own, *foreign.values()))


def test_removal_frees_every_shard_and_nothing_else(hub, tmp_path, tiny, localspec_home):
    write_model(tmp_path / "m-Q8_0.gguf", shards=3)
    hub.add("org/m", tmp_path)
    hub.add("org/m", {"m-F16.gguf": tiny(), "m-F32.gguf": tiny()})  # one blob
    for quant in ("q8_0", "f16", "f32"):
        fetch(resolve(f"org/m:{quant}"))

    assert len(remove(resolve("org/m:q8_0"))) == 3
    assert remove(resolve("org/m:q8_0")) == []
    remove(resolve("org/m:f16"))
    assert local_path(resolve("org/m:f32")).read_bytes() == tiny().read_bytes()
    remove(resolve("org/m:f32"))
    assert large_files(localspec_home) == []


def test_removal_clears_an_unfinished_download(hub, tiny, localspec_home):
    hub.add("org/m", {"m.gguf": tiny()})
    hub.stop_at["m.gguf"] = 100_000
    with pytest.raises(DownloadError):
        fetch(resolve("org/m"))
    assert large_files(localspec_home) == remove(resolve("org/m")) != []
    assert large_files(localspec_home) == []


def test_a_downloaded_checkpoint_goes_with_its_last_conversion(hub, tmp_path, localspec_home):
    hub.add("org/m", write_checkpoint(tmp_path))
    first, second = (fetch(resolve(f"org/m:{quant}")) for quant in ("f16", "f32"))
    assert remove(resolve("org/m:f16")) == [first]
    assert [path.name for path in remove(resolve(second))] == [second.name, "model.safetensors"]
    assert large_files(localspec_home) == []


def test_a_checkpoint_that_was_already_there_stays(tmp_path, localspec_home, hub):
    cached = write_checkpoint(localspec_home / "hub" / "models--org--m" / "snapshots" / ("a" * 40))
    for spec, folder in (("org/m:f16", cached), (f"{tmp_path}:f16", write_checkpoint(tmp_path))):
        path = fetch(resolve(spec))
        assert remove(resolve(spec)) == [path]
        assert (folder / "model.safetensors").exists()


def test_the_default_cache_is_only_read_when_storage_is_moved():
    cache = Path.home() / ".cache" / "huggingface" / "hub"
    path = write_model(cache / "models--org--m" / "snapshots" / ("a" * 40) / "m-Q8_0.gguf")
    with pytest.raises(InputError, match="outside LOCALSPEC_HOME"):
        remove(resolve("org/m:q8_0"))
    assert present()["org/m:q8_0"].path == path
