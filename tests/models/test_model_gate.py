import gguf
import numpy as np
import pytest
import yaml

from localspec.errors import ModelFileError
from localspec.heads import judge, require_runnable
from localspec.models import registry
from localspec.models.ref import recommended_draft, resolve


def verdict(target, draft=None):
    return judge(resolve(target), draft and resolve(draft))


def write_stub(path, arch="llama", tokens=("a", "b"), kinds=None, layers=1, **tokenizer):
    """A file with a header that the gate can read, and one tensor."""
    writer = gguf.GGUFWriter(path, arch)
    writer.add_block_count(layers)
    writer.add_token_list(list(tokens))
    writer.add_token_types(kinds or [1] * len(tokens))
    for key, value in {"model": "gpt2", "pre": "qwen2", **tokenizer}.items():
        add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}[type(value)]
        add(f"tokenizer.ggml.{key}", value)
    writer.add_tensor("token_embd.weight", np.zeros(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_models_with_one_tokenizer_pass(tiny):
    assert verdict(tiny()).ok
    assert verdict(tiny(), tiny("qwen3", seed=1)).reason.endswith("their tokenizers match.")
    assert verdict(tiny(), tiny(tokenizer_variant="merges")).ok


def test_padding_passes_either_way_round_up_to_128(tiny):
    assert verdict(tiny(pad_vocab=128), tiny()).ok
    assert verdict(tiny(), tiny(pad_vocab=128)).ok
    assert "more than 128 apart" in verdict(tiny(), tiny(pad_vocab=129)).reason


@pytest.mark.slow
def test_large_vocabularies_are_compared_to_the_last_token(tmp_path):
    tokens = [f"t{index}" for index in range(152064)]
    large = write_stub(tmp_path / "large.gguf", tokens=tokens)
    assert verdict(write_stub(tmp_path / "small.gguf", tokens=tokens[:151936]), large).ok
    other = verdict(large, write_stub(tmp_path / "other.gguf", tokens=[*tokens[:151935], "other"]))
    assert not other.ok
    assert "token 151935 is 't151935' in the target and 'other' in the draft" in other.reason


@pytest.mark.parametrize(
    ("target", "draft", "difference"),
    [
        ({}, {"tokens": ["b", "a"]}, "token 0 is 'a' in the target and 'b' in the draft"),
        ({}, {"model": "llama"}, "type is 'gpt2' and the draft's 'llama'"),
        ({}, {"add_bos_token": True}, "only the draft adds the BOS"),
        ({"pre": "llama-bpe"}, {}, "only the target adds the BOS"),
        ({"pre": "llama-bpe"}, {"add_bos_token": True}, None),
        ({"pre": "llama-bpe", "bos_token_id": 0}, {"pre": "llama-bpe", "bos_token_id": 1}, "BOS token is 0"),
        ({"eos_token_id": 0}, {"eos_token_id": 1}, None),
        ({}, {"pre": "from-the-future"}, "does not know the draft's"),
        ({"kinds": [1, 5]}, {"tokens": ["a", "<pad>"], "kinds": [1, 5]}, None),
        ({"kinds": [1, 5]}, {"tokens": ["a", "<think>"], "kinds": [1, 4]}, "token 1"),
        ({"model": "llama"}, {"model": "llama"}, None),
        ({"model": "gemma4", "add_bos_token": False}, {"model": "gemma4", "add_bos_token": True}, None),
    ],
)
def test_the_first_difference_is_named(tmp_path, target, draft, difference):
    result = verdict(write_stub(tmp_path / "t.gguf", **target), write_stub(tmp_path / "d.gguf", **draft))
    assert result.ok == (difference is None)
    assert (difference or "match") in result.reason


@pytest.mark.parametrize(("arch", "kind"), [("mamba", "recurrent"), ("lfm2", "hybrid")])
def test_recurrent_state_is_refused_but_runs_plainly(tiny, arch, kind):
    for role, result in (("target", verdict(tiny(arch))), ("draft", verdict(tiny(), tiny(arch)))):
        assert not result.ok
        assert result.reason.startswith(f"The {role}")
        assert f"{kind} model ({arch})" in result.reason
    require_runnable(tiny(arch))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"arch": "bert"}, "encoder or embedding model"),
        ({"arch": "t5"}, "has an encoder"),
        ({"arch": "dream"}, "diffusion model"),
        ({"arch": "eagle3"}, "draft head"),
        ({"arch": "gemma4-assistant"}, "draft head"),
        ({"arch": "clip"}, "projector"),
        ({"arch": "flux"}, "does not know"),
        ({"layers": 0}, "layer count is 0"),
        ({"tokens": []}, "no tokenizer"),
    ],
)
def test_files_that_cannot_generate_are_refused_everywhere(tiny, tmp_path, options, cause):
    path = write_stub(tmp_path / "odd.gguf", **options)
    with pytest.raises(ModelFileError, match=rf"odd\.gguf .*{cause}"):
        require_runnable(path)
    for result in (verdict(path), *([] if cause == "draft head" else [verdict(tiny(), path)])):
        assert not result.ok
        assert cause in result.reason


def test_a_damaged_file_is_an_error_not_a_verdict(tmp_path):
    (tmp_path / "empty.gguf").touch()
    with pytest.raises(ModelFileError, match="is empty"):
        verdict(tmp_path / "empty.gguf")


def test_keys_are_judged_from_their_records_alone(hub, tiny):
    for key in registry.names():
        ref = resolve(key)
        result = judge(ref, recommended_draft(ref))
        is_hybrid = ref.name.startswith(("qwen3_5", "qwen3_6", "nemotron", "lfm2"))
        assert ("is a hybrid model" in result.reason) == is_hybrid, key
        assert result.ok == (not is_hybrid and not key.startswith(("mtp_", "all_minilm_", "ms_marco_"))), key
    assert verdict("gemma4_e4b", "gemma4_e2b").ok
    assert verdict("qwen2_5_0_5b", "qwen2_5_7b").ok
    assert "that of qwen3 and the draft that of qwen2.5" in verdict("qwen3_8b", "qwen2_5_0_5b").reason
    assert not verdict("smollm2_1_7b", tiny()).ok
    assert not verdict("smollm2_1_7b", "some/repo").known
    assert hub.requests == []


def test_a_present_file_outranks_the_record(tiny, localspec_home):
    localspec_home.mkdir()
    (localspec_home / "models.yaml").write_text(
        yaml.safe_dump({"models": {"a": {"path": str(tiny("mamba")), "architecture": "llama"}}})
    )
    assert "recurrent" in verdict("a").reason
