import os
import random
import re
import shutil

import gguf
import pytest
from tiny import write_model

from localspec.errors import ModelFileError
from localspec.gguf_header import read_header, validate


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copyfile(tiny(quant="q4_k_m"), tmp_path / "model.gguf")


@pytest.fixture
def shards(tmp_path):
    write_model(tmp_path / "split.gguf", shards=3)
    return sorted(tmp_path.glob("split-*"))


def test_the_header_equals_that_of_the_gguf_package(model):
    header, reader = read_header(model), gguf.GGUFReader(model)
    assert [(t.name, t.type, t.shape, t.n_bytes) for t in header.tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.n_bytes) for t in reader.tensors
    ]
    assert len(header.metadata) == reader.fields["GGUF.kv_count"].contents()
    for key, value in header.metadata.items():
        if hasattr(value, "read"):
            value = [item.decode() if isinstance(item, bytes) else item for item in value.read()]
        assert value == reader.fields[key].contents()


def test_a_file_cut_anywhere_is_refused(model):
    size, start = model.stat().st_size, gguf.GGUFReader(model).data_offset
    for length in sorted(
        {size - 1, int(size * 0.9), 1024, *range(0, start + 99, 7), *range(40)}, reverse=True
    ):
        os.truncate(model, length)
        with pytest.raises(ModelFileError, match=r"model\.gguf is (cut short|empty)"):
            validate(model)


def test_random_damage_raises_only_our_error(model):
    data, start = model.read_bytes(), gguf.GGUFReader(model).data_offset
    chance, refused = random.Random(0), 0
    for number in range(400):
        path = model.rename(model.with_name(f"{number}.gguf"))
        with path.open("r+b") as file:
            damaged = bytearray(data[:start])
            damaged[chance.randrange(start)] = chance.randrange(256)
            file.write(damaged)
        try:
            validate(path)
        except ModelFileError as error:
            assert path.name in str(error)
            refused += 1
        model = path
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b'\x10\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (b"PK\3\4" * 20, "not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF\3\0\0\0" + b"\xff" * 64, "cut short or damaged"),
    ],
)
def test_other_content_is_named(tmp_path, content, cause):
    (path := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(ModelFileError, match=rf"model\.gguf .*{cause}"):
        validate(path)


def test_a_folder_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(ModelFileError, match="is a folder"):
        validate(tmp_path)
    with pytest.raises(ModelFileError, match=r"gone\.gguf does not exist"):
        validate(tmp_path / "gone.gguf")


def test_a_repeated_token_is_refused_since_llama_cpp_would_abort(model):
    one = (1).to_bytes(8, "little")
    model.write_bytes(model.read_bytes().replace(one + b"b", one + b"a", 1))
    with pytest.raises(ModelFileError, match="repeats a token"):
        validate(model)


def test_any_shard_leads_to_the_whole_model(shards, tiny):
    for shard in shards:
        assert validate(shard) == shards[0]
        assert read_header(shard).shards == tuple(shards)
        assert read_header(shard).tensors == read_header(tiny()).tensors
        assert read_header(shard).architecture == "llama"


@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 5000)])
def test_a_missing_or_cut_shard_is_named(shards, spoil):
    spoil(shards[2])
    with pytest.raises(ModelFileError, match=re.escape(shards[2].name)):
        validate(shards[0])


def test_misnamed_shards_are_refused(shards):
    shutil.copyfile(shards[1], shards[2])
    with pytest.raises(ModelFileError, match="is not shard 3"):
        validate(shards[0])
    with pytest.raises(ModelFileError, match="one of 3 shards"):
        validate(shards[0].rename(shards[0].with_name("alone.gguf")))


def test_long_arrays_of_short_and_long_strings(tmp_path):
    merges = ["x" * (200 if index == 300 else index % 40 + 1) for index in range(1000)]
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_token_merges(merges)
    writer.add_name("after")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = read_header(tmp_path / "model.gguf").metadata
    assert metadata["general.name"] == "after"
    assert metadata["tokenizer.ggml.merges"].read() == [merge.encode() for merge in merges]
