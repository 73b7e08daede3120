import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from head_checkpoints import eagle, medusa, write_head
from hf_checkpoints import write_checkpoint
from tiny import N_VOCAB, write_model

from localspec.errors import IncompatibleError, ModelFileError
from localspec.gguf_header import read_header
from localspec.heads import judge, require_runnable, resolve_head
from localspec.heads.detect import identify, of_checkpoint, of_name
from localspec.models import hub_cache
from localspec.models.ref import resolve
from localspec.models.store import list_models, remove

LAYERS = {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}


def stored():
    return [(model.name, model.architecture) for model in list_models() if model.present]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("owner/EAGLE-LLaMA3-Instruct-8B", "eagle"),
        ("owner/EAGLE3-LLaMA3.1-Instruct-8B", "eagle3"),
        ("owner/Qwen3-8B_eagle3", "eagle3"),
        ("owner/beagle", "draft_model"),
        ("owner/medusa-7b", "draft_model"),
    ],
)
def test_names(name, method):
    assert of_name(name) == identify(resolve(name)).method == method


@pytest.mark.parametrize(
    ("config", "method"),
    [
        ({"model_type": "medusa"}, "medusa"),
        ({"model_type": "llama", "medusa_num_heads": 5, "num_hidden_layers": 32}, "medusa"),
        ({"model_type": "MLP_Speculator"}, "mlp_speculator"),
        *(({"model_type": kind}, "mtp") for kind in ("mtp", "deepseek_mtp", "gemma4_assistant")),
        ({"model_type": "eagle"}, "eagle"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "eagle3"),
        ({"speculators_model_type": "eagle3"}, "eagle3"),
        ({"model_type": "llama", "draft_vocab_size": 32000}, "eagle3"),
        ({"model_type": "llama", "num_hidden_layers": 32}, "draft_model"),
        ({"model_type": "llama", "num_hidden_layers": 1}, None),
        ({"model_type": [], "architectures": 3, "num_hidden_layers": "x"}, None),
    ],
)
def test_configs(config, method):
    assert of_checkpoint(config, ()) == method


def test_the_files_beat_the_name(tiny, tmp_path):
    folders = {
        "medusa": write_head(tmp_path / "eagle-a", medusa()),
        "eagle3": write_head(tmp_path / "eagle-b", eagle(third=True)),
        "eagle": write_head(tmp_path / "eagle3", eagle()),
        "draft_model": write_checkpoint(tmp_path / "eagle-c"),
    }
    assert {identify(resolve(folder)).method: folder for folder in folders.values()} == folders
    for ordinary in (folders["draft_model"], shutil.copy(tiny(), tmp_path / "eagle3.gguf")):
        assert resolve_head(None, resolve(ordinary), tiny()) is None


@pytest.mark.parametrize("stated", ["eagle", "draft_model", "mtp"])
def test_a_stated_method_that_contradicts_the_files_names_both(tiny, tmp_path, stated):
    head = resolve(write_head(tmp_path / "head", medusa()))
    with pytest.raises(IncompatibleError, match=f"method is {stated}, but .* is a head for medusa") as caught:
        resolve_head(stated, head, tiny())
    assert judge(resolve(tiny()), head, stated).reason == str(caught.value)
    assert "is an ordinary model" in judge(resolve(tiny()), resolve(tiny()), "medusa").reason


@pytest.mark.parametrize(
    ("method", "head"), [("medusa", medusa()), ("eagle", eagle()), ("eagle3", eagle(True, **LAYERS))]
)
def test_a_pickled_head_converts_as_its_safetensors_do_and_its_gguf_is_used_as_it_is(
    tiny, tmp_path, method, head
):
    refs = [resolve(write_head(tmp_path / file / "head", head, file)) for file in ("a.safetensors", "b.bin")]
    assert judge(resolve(tiny()), refs[1]).ok
    (first, safe), (second, pickled) = (resolve_head(None, ref, tiny()) for ref in refs)
    size = sum(tensor.n_bytes for tensor in read_header(safe).tensors)
    assert first == second == read_header(safe).architecture == method
    assert safe.read_bytes()[-size:] == pickled.read_bytes()[-size:]
    assert resolve_head("auto", resolve(safe), tiny()) == (method, safe)
    assert judge(resolve(tiny()), resolve(safe), method).ok
    assert "hidden size" in judge(resolve(tiny(n_embd=128)), resolve(safe)).reason
    with pytest.raises(ModelFileError, match="draft head"):
        require_runnable(safe)


def test_conversion_happens_once_for_each_checkpoint_target_and_format(tmp_path, tiny, monkeypatch):
    folder, target, calls = write_head(tmp_path / "head", medusa()), write_model(tmp_path / "t.gguf"), []

    def convert(target=target):
        return resolve_head(None, resolve(folder), target, lambda *call: calls.append(call[0]))[1]

    def conversions():
        return sum(call.startswith("Converting") for call in calls)

    with ThreadPoolExecutor(3) as pool:
        (first,) = set(pool.map(lambda _: convert(), range(3)))
    assert conversions() == 1
    other = convert(tiny())
    assert other != first and first.exists() and convert() == first and conversions() == 2

    changes = [
        lambda: first.write_bytes(b"GGUF"),
        lambda: write_model(target, seed=1),
        lambda: monkeypatch.setattr("localspec.heads.medusa.METHOD.format", 99),
    ]
    for count, change in enumerate(changes, 3):
        change()
        assert {convert(), other} == set(first.parent.glob("*.gguf")) and conversions() == count
    write_head(folder, medusa(seed=5))
    assert convert().parent != first.parent and not first.parent.exists()
    assert stored() == [(str(folder), "medusa")]
    assert len(remove(resolve(folder))) == 1 and not stored() and (folder / "model.safetensors").exists()


def test_a_failed_conversion_leaves_no_file(tiny, tmp_path, localspec_home):
    config, tensors = medusa()
    tensors["1.1.weight"][-1, -1] = float("inf")
    with pytest.raises(ModelFileError, match="infinity"):
        resolve_head(None, resolve(write_head(tmp_path / "head", (config, tensors))), tiny())
    assert not [*localspec_home.rglob("*.gguf"), *localspec_home.rglob("*.partial")]


@pytest.mark.parametrize(
    ("head", "target", "cause"),
    [
        (medusa(width=64), "llama", "hidden size of 64, and the target's is 256"),
        (medusa(n_vocab=40), "llama", f"vocabulary of 40 tokens, and the target's has {N_VOCAB}"),
        (({"model_type": "mlp_speculator", "emb_dim": 96}, {}), "llama", "hidden size of 96"),
        (eagle(vocab_size=32000), "llama", "vocabulary of 32000"),
        (eagle(True, target_hidden_size=4096), "llama", "hidden size of 4096"),
        (eagle(True, eagle_aux_hidden_state_layer_ids=[0, 1, 29]), "llama", "layer 29, and the target has 2"),
        (eagle(True), "llama", "and the target has 2 layers"),
        (eagle(True, **LAYERS), "qwen2", "is a qwen2 model, .* cannot use eagle3"),
        (({"model_type": "deepseek_mtp"}, {}), "llama", "Name a GGUF file"),
    ],
)
def test_the_gate_names_a_mismatch_and_nothing_is_converted(tiny, tmp_path, head, target, cause):
    ref = resolve(write_head(tmp_path / "head", head))
    verdict = judge(resolve(tiny(target)), ref)
    with pytest.raises(IncompatibleError, match=cause) as caught:
        resolve_head(None, ref, tiny(target))
    assert not verdict.ok and verdict.reason[-60:] == str(caught.value)[-60:] and not stored()


def test_the_gate_on_hybrids_mtp_layers_and_the_registrys_heads(tiny, tmp_path):
    head = resolve(write_head(tmp_path / "head", medusa()))
    assert "is a draft head (medusa)" in judge(head, None).reason
    assert "is a hybrid model" in judge(resolve(tiny("hybrid")), head).reason
    assert "holds no MTP layers" in judge(resolve(tiny()), None, "mtp").reason
    with pytest.raises(IncompatibleError, match="holds no MTP layers"):
        resolve_head("mtp", None, tiny())
    assert resolve_head(None, None, tiny()) is None
    assert judge(resolve("gemma4_e4b"), resolve("mtp_e4b")).reason.startswith("gemma4_e4b (gemma4) can")
    assert not judge(resolve("qwen3_8b"), resolve("mtp_e4b")).ok
    assert not judge(resolve("qwen2_5_7b"), resolve("owner/x-eagle3")).ok
    assert not judge(resolve(tiny()), resolve("owner/x-eagle3")).known


@pytest.mark.parametrize(
    ("head", "file", "shards"),
    [(medusa(), "medusa_lm_head.pt", 1), (eagle(), "model.safetensors", 2)],
)
def test_a_repository_is_downloaded_once_listed_and_removed(hub, tiny, tmp_path, head, file, shards):
    hub.add("owner/head", write_head(tmp_path / "head", head, file, shards))
    ref = resolve("owner/head")
    method, path = resolve_head(None, ref, tiny())
    hub.requests.clear()
    assert resolve_head(None, ref, tiny()) == (method, path) and judge(resolve(tiny()), ref).known
    assert not hub.requests and stored() == [("owner/head", method)]
    assert len(remove(ref)) == 1 + shards and not stored()
    folder = hub_cache.repo_folder("owner/head")
    left = {file.resolve() for file in [*folder.glob("blobs/*"), *folder.glob("snapshots/*/*")]}
    assert [file.read_bytes()[:1] for file in left] == [b"{"]


@pytest.mark.parametrize(
    ("head", "cause"), [(eagle(hidden_size=64), "hidden size of 64"), (({"model_type": "mtp"}, {}), "GGUF")]
)
def test_a_config_that_does_not_fit_stops_the_download(hub, tiny, tmp_path, head, cause):
    hub.add("owner/eagle-x", write_head(tmp_path / "head", head))
    with pytest.raises((IncompatibleError, ModelFileError), match=cause):
        resolve_head(None, resolve("owner/eagle-x"), tiny())
    assert not hub.transfers("model.safetensors")


def test_ordinary_drafts_and_head_ggufs_in_repositories(hub, tiny, tmp_path):
    _, converted = resolve_head(None, resolve(write_head(tmp_path / "head", medusa())), tiny())
    hub.add("owner/head-GGUF", {"head-Q8_0.gguf": converted})
    hub.add("owner/eagle-GGUF", {"model-Q8_0.gguf": tiny()})
    hub.add("owner/small", write_checkpoint(tmp_path / "small"))
    method, path = resolve_head(None, resolve("owner/head-GGUF"), tiny())
    assert method == "medusa" and path.read_bytes() == converted.read_bytes()
    for name in ("owner/eagle-GGUF", "owner/small", "smollm2_135m"):
        assert resolve_head(None, resolve(name), tiny()) is None
    assert not hub.transfers("model.safetensors")
