"""Damaged checkpoints, registries and names give a result or a short error."""

import json
import zipfile

import numpy as np
import pytest
import yaml
from fuzzing import fuzz, mutate_bytes, mutate_json, mutate_text
from heads.head_checkpoints import eagle, medusa, torch_save, write_head
from hf_checkpoints import replace_with_sentencepiece_model, write_checkpoint, write_embedder

from localspec.engine.tokenizer.standalone import Tokenizer
from localspec.errors import ConfigError, InputError, ModelFileError
from localspec.heads import identify
from localspec.heads.published import HeadCheckpoint
from localspec.models.convert.writer import convert, require_convertible
from localspec.models.fetch import local_path
from localspec.models.ref import helpful_draft, resolve
from localspec.models.store import list_models

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # numpy's would reach the terminal

ROUNDS = 40
SMALL = {"num_hidden_layers": 1}
ROPE = {"factor": 8.0, "original_max_position_embeddings": 64, "low_freq_factor": 1, "high_freq_factor": 4}
CONFIG_WORDS = ["head_dim", "rope_theta", "rope_parameters", "attention_factor", "no_rope_layers", "yarn"]
CONFIG_WORDS += ["llama", "bert", "gpt2", "smollm3", "n_inner", "pad_token_id", "pooling_mode", "Dense"]
TOKENIZER_WORDS = ["type", "Sequence", "ByteLevel", "added_tokens_decoder", "chat_template", "name", "<s>"]
REGISTRY = {
    "version": 1,
    "models": {
        "a": {"path": "m.gguf", "aliases": ["b"], "draft": "c", "family": "f", "size": "1b", "size_gb": 1.5},
        "c": {
            "gguf": {"repo": "o/r", "revision": "v1", "file": "m-Q8_0.gguf"},
            "vocab_size": 9,
            "size_gb": 1,
        },
        "d": {"safetensors": {"repo": "o/r"}, "quant": "f16", "quants": {"q4_0": {"repo": "o/s"}}},
    },
}


def short_errors(case, limit=600):
    """`case`, whose refusals must also be short."""

    def checked(rng):
        try:
            case(rng)
        except InputError as error:
            assert len(str(error)) < limit, str(error)[:300]

    return checked


def with_damage(file, damage, use):
    """Call `use` while `file` holds what `damage` makes of its bytes."""
    whole = file.read_bytes()
    try:
        file.write_bytes(damage(whole))
        use()
    finally:
        file.write_bytes(whole)


def json_damage(rng, words):
    def damage(data):
        if rng.random() < 0.1:
            return mutate_bytes(rng, data)
        value = json.loads(data)
        if (
            isinstance(value, dict) and "model" in value and rng.random() < 0.7
        ):  # or the vocabulary takes every edit
            large = {key: value["model"].pop(key) for key in ("vocab", "merges") if key in value["model"]}
            value = mutate_json(rng, value, words)
            if isinstance(value, dict) and isinstance(value.get("model"), dict):
                value["model"] |= large
            return json.dumps(value).encode()
        return json.dumps(mutate_json(rng, value, words)).encode()

    return damage


def table_damage(rng):
    def damage(data):
        end = 8 + int.from_bytes(data[:8], "little")
        if rng.random() < 0.4:
            return mutate_bytes(rng, data, within=end + 64)
        table = json.dumps(
            mutate_json(rng, json.loads(data[8:end]), ["F16", "BF16", "I64", "shape"])
        ).encode()
        return len(table).to_bytes(8, "little") + table + data[end:]

    return damage


@pytest.fixture
def checkpoints(tmp_path):
    return [
        write_checkpoint(tmp_path / "a", shards=2, rope_scaling={"rope_type": "llama3", **ROPE}, **SMALL),
        write_checkpoint(
            tmp_path / "b", "qwen3", tokenizer="qwen2", rope_scaling={"type": "yarn", **ROPE}, **SMALL
        ),
        write_checkpoint(tmp_path / "c", "smollm3", tokenizer="sentencepiece", dtype="BF16", **SMALL),
        write_checkpoint(tmp_path / "d", "gpt2", tokenizer="llama3", n_layer=1),
        write_embedder(tmp_path / "e", **SMALL),
    ]


def converts(folder):
    """The result's tokenizer must load, or be refused."""
    require_convertible(folder, "m")
    convert(folder, path := folder.parent / "out.gguf", "f16", name="m")
    Tokenizer(path).close()


def reads_every_tensor(folder):
    checkpoint = HeadCheckpoint(folder)
    for name in checkpoint.shapes:
        checkpoint.tensor(name)


def fuzz_files(folders, patterns, damage, use=converts):
    files = [
        (folder, file) for folder in folders for pattern in patterns for file in sorted(folder.glob(pattern))
    ]

    def case(rng):
        folder, file = rng.choice(files)
        with_damage(file, damage(rng), lambda: use(folder))

    for folder in folders:
        use(folder)
    fuzz(short_errors(case), ROUNDS)


def test_fuzz_checkpoint_config(checkpoints):
    patterns = ["config.json", "config.json", "*.index.json", "modules.json", "1_Pooling/*"]
    fuzz_files(checkpoints, patterns, lambda rng: json_damage(rng, CONFIG_WORDS))


@pytest.mark.slow
def test_fuzz_checkpoint_tokenizer(checkpoints):
    fuzz_files(checkpoints, ["tokenizer*.json"], lambda rng: json_damage(rng, TOKENIZER_WORDS))


def test_fuzz_checkpoint_safetensors(checkpoints):
    fuzz_files(checkpoints, ["*.safetensors"], table_damage)


def test_fuzz_checkpoint_sentencepiece(checkpoints):
    replace_with_sentencepiece_model(checkpoints[2])
    fuzz_files(checkpoints[2:3], ["tokenizer.model"], lambda rng: lambda data: mutate_bytes(rng, data))


def test_fuzz_checkpoint_of_a_head(tmp_path):
    def use(folder):
        identify(resolve(folder))
        reads_every_tensor(folder)

    def damage(rng):
        return lambda data: (json_damage(rng, CONFIG_WORDS) if data[:1] == b"{" else table_damage(rng))(data)

    fuzz_files(
        [write_head(tmp_path / "a", medusa(8, 16)), write_head(tmp_path / "b", eagle())], ["*"], damage, use
    )


def test_fuzz_checkpoint_pickle(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {"a": np.ones((3, 4), np.float32), "b": np.ones(5, np.float16), "c": np.ones((), np.int64)}
    path, archives = tmp_path / "model.pt", []
    for protocol, value in ((2, tensors), (4, {"state_dict": tensors, "steps": [1, 2.0]})):
        with zipfile.ZipFile(torch_save(value, path, protocol)) as archive:
            archives.append({name: archive.read(name) for name in archive.namelist()})

    def case(rng):
        entries, in_pickle = rng.choice(archives), rng.random() < 0.7  # the zip's checksum would hide these
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in entries.items():
                damaged = in_pickle and name.endswith(".pkl")
                archive.writestr(zipfile.ZipInfo(name), mutate_bytes(rng, data) if damaged else data)
        if not in_pickle:
            path.write_bytes(mutate_bytes(rng, path.read_bytes()))
        reads_every_tensor(tmp_path)

    fuzz(short_errors(case), 5 * ROUNDS)


def test_fuzz_registry(localspec_home, monkeypatch):
    monkeypatch.setattr("localspec.models.registry._bundled", dict)  # listing those takes most of a round
    localspec_home.mkdir()
    (localspec_home / "m.gguf").touch()
    marks = [
        "&a ",
        "*a",
        "<<: ",
        "[",
        "{",
        "- ",
        ": ",
        "\n  ",
        "!!binary ",
        ".inf",
        "2020-13-45",
        "~x",
        "../",
    ]

    def case(rng):
        if rng.random() < 0.5:
            text = json.dumps(mutate_json(rng, REGISTRY, [*REGISTRY["models"]["a"], "gguf", "quants", "nan"]))
        else:
            text = mutate_text(rng, yaml.safe_dump(REGISTRY), marks)
        (localspec_home / "models.yaml").write_bytes(text.encode(errors="replace"))
        for listing in list_models():
            helpful_draft(resolve(listing.name))

    fuzz(short_errors(case, 9000), ROUNDS)  # a path is shown whole


def test_fuzz_model_names():
    names = [
        "smollm2:135m-q4_0",
        "qwen3_8b:q8_0",
        "hf.co/o/r:Q8_0",
        "https://huggingface.co/o/r/blob/v1/m.gguf?a=b",
    ]

    def case(rng):
        ref = resolve(
            mutate_text(rng, rng.choice(names), [":", "/", "@", "%2F", "..", "ollama:", ".gguf", "~"])
        )
        local_path(ref)
        assert resolve(ref.name) == ref

    fuzz(case, 5 * ROUNDS, allowed=(InputError,))


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"rope_theta": 0}, "rope_theta cannot be 0"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3", **ROPE, "factor": 0}}, "factor cannot be 0"),
        ("config.json", {"rms_norm_eps": float("nan")}, "rms_norm_eps cannot be nan"),
        ("config.json", {"max_position_embeddings": -1}, "max_position_embeddings in config.json"),
        ("config.json", {"vocab_size": 2**31}, "vocab_size in config.json"),
        ("config.json", {"head_dim": 2**40}, "head_dim in config.json"),
        ("config.json", {"num_attention_heads": 4.0}, "num_attention_heads in config.json"),
        ("tokenizer_config.json", {"chat_template": -1}, "not text"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"-1": {"content": "x"}}}, "id is -1"),
        ("model.safetensors.index.json", {"weight_map": {"a": "../b/model.safetensors"}}, "not a file of"),
    ],
)
def test_wrong_fields_are_named(tmp_path, file, changes, cause):
    path = write_checkpoint(tmp_path / "a", shards=2, **SMALL) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ModelFileError, match=cause):
        converts(path.parent)


def test_an_endless_number_in_a_sentencepiece_model_is_refused(tmp_path):
    (write_checkpoint(tmp_path, tokenizer="sentencepiece") / "tokenizer.model").write_bytes(b"\xff" * 2**24)
    with pytest.raises(ModelFileError, match="not a SentencePiece model"):
        require_convertible(tmp_path, "m")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("[" * 100_000, "nest"),
        ("{path: x, size_gb: .inf}", "size_gb"),
        ("{path: x, size_gb: nan}", "size_gb"),
        ('{path: "a\\0"}', "`path`"),
        (f"{{path: x, quant: {'q' * 5000}}}", "Unknown quantisation"),
        ("{gguf: {repo: a/b, revision: ../../x}}", "not a branch"),
    ],
    ids=lambda text: text[:30],
)
def test_a_wrong_registry_gets_a_short_error(localspec_home, entry, cause):
    localspec_home.mkdir()
    (localspec_home / "models.yaml").write_text(f"models:\n  a: {entry}")
    with pytest.raises(ConfigError, match=cause) as raised:
        list_models()
    assert len(str(raised.value)) < 600


def test_a_registry_reads_the_same_however_it_was_saved(localspec_home):
    localspec_home.mkdir()
    text = "models:\r\n a:\r\n  size: 7\r\n  gguf: {repo: a/b, revision: 1234567}\r\n  licence: 2020-13-45"
    for encoding in ("utf-8-sig", "utf-16"):
        (localspec_home / "models.yaml").write_bytes(text.encode(encoding))
        assert (resolve("a").gguf.revision, resolve("a").entry.size) == ("1234567", "7")
