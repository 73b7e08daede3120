import os
import pickle
import zipfile
from collections import OrderedDict
from contextlib import suppress

import numpy as np
import pytest
from head_checkpoints import View, medusa, noise, torch_save, write_head

from localspec.errors import ModelFileError
from localspec.heads.published import HeadCheckpoint


@pytest.fixture
def saved(tmp_path):
    def saved(value, **options):
        (tmp_path / "config.json").write_text("{}")
        torch_save(value, tmp_path / "pytorch_model.bin", **options)
        return HeadCheckpoint(tmp_path)

    return saved


@pytest.mark.parametrize(
    ("file", "shards"),
    [
        *((name, 1) for name in ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "Other.PTH")),
        *((name, shards) for name in ("model.safetensors", "pytorch_model.bin") for shards in (1, 3)),
    ],
)
def test_every_layout_gives_the_same_tensors(tmp_path, file, shards):
    config, tensors = medusa(32, 40)
    tensors |= {"d2t": np.arange(5) * 2**33, "t2d": np.array([True, False])}
    write_head(tmp_path, (config, tensors), file, shards)
    (tmp_path / "training_args.bin").write_bytes(b"not weights")
    checkpoint = HeadCheckpoint(tmp_path)
    assert (checkpoint.config, checkpoint.shapes) == (config, {k: v.shape for k, v in tensors.items()})
    for name, values in tensors.items():
        assert np.array_equal(read := checkpoint.tensor(name), values)
        assert read.dtype == np.float32 if values.dtype.kind == "f" else read.dtype.kind in "iu"


def test_safetensors_beat_a_pickle_and_medusa_heads_beat_their_base_model(tmp_path):
    write_head(tmp_path, ({}, {"pickled": noise(2)}), "pytorch_model.bin")
    write_head(tmp_path, ({}, {"safe": noise(2)}))
    assert list(HeadCheckpoint(tmp_path).shapes) == ["safe"]
    write_head(tmp_path, ({}, {"heads": noise(2)}), "medusa_lm_head.pt")
    assert list(HeadCheckpoint(tmp_path).shapes) == ["heads"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_views_bfloat16_and_nested_state_dicts(saved, protocol):
    flat = np.arange(20, dtype=np.float32)
    brain = (flat.view(np.uint32) >> 16).astype(np.uint16)
    state = OrderedDict(turned=View(flat, 2, (3, 4), (1, 3)), brain=View(brain, 0, (4, 5), (5, 1)))
    state._metadata = {"": {"version": 1}}
    checkpoint = saved({"epoch": 3, "losses": [0.5, None], "state_dict": state}, protocol=protocol)
    assert np.array_equal(checkpoint.tensor("turned"), flat[2:14].reshape(4, 3).T)
    assert np.array_equal(checkpoint.tensor("brain"), flat.reshape(4, 5))


def test_a_pickle_that_calls_a_function_is_refused_and_nothing_runs(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ModelFileError, match=r"holds the Python object '\w+\.mkdir'.*safetensors"):
        saved({"weight": noise(2), "extra": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "view", [(3, (2,), (1,)), (0, (2,), (4,)), (0, (2**20, 2**20), (0, 0)), (1, (2,), (-1,)), (0, (2,), ())]
)
def test_a_tensor_cannot_reach_outside_its_storage(saved, view):
    with pytest.raises(ModelFileError, match="not a PyTorch file"):
        saved({"w": View(np.ones(4, np.float32), *view)}).tensor("w")


def test_a_damaged_pickle_is_read_or_refused_but_never_crashes(saved, tmp_path):
    path, random, refused = tmp_path / "pytorch_model.bin", np.random.default_rng(0), 0
    saved(OrderedDict(a=noise(2, 3), b=noise(4)))
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(300):
        data = bytearray(entries["head/data.pkl"])
        data[random.integers(len(data))] = random.integers(256)
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in (entries | {"head/data.pkl": bytes(data)}).items():
                archive.writestr(name, content)
        refused += 1
        with suppress(ModelFileError):
            checkpoint = HeadCheckpoint(tmp_path)
            assert all(checkpoint.tensor(name).shape == shape for name, shape in checkpoint.shapes.items())
            refused -= 1
    assert 150 < refused < 300


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("share", [0, 0.1, 0.9])
def test_a_truncated_file_is_named(tmp_path, file, share):
    path = write_head(tmp_path, medusa(32, 40), file) / file
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(ModelFileError, match=f"{file} is cut short"):
        HeadCheckpoint(tmp_path)


def test_other_faults_name_their_cause(tmp_path):
    sharded = write_head(tmp_path / "sharded", medusa(32, 40), shards=3)
    (sharded / "model-00002-of-00003.safetensors").unlink()
    old = write_head(tmp_path / "old", ({}, {}), "model.pt")
    (old / "model.pt").write_bytes(pickle.dumps({}, 2))
    for name in ("a.pt", "b.pt"):
        several = write_head(tmp_path / "several", medusa(32, 40), name)
    causes = {sharded: "lacks model-00002-of", old: "before 1.6", several: r"several sets .*a\.pt, b\.pt"}
    for folder, cause in causes.items():
        with pytest.raises(ModelFileError, match=cause):
            HeadCheckpoint(folder)
    odd = HeadCheckpoint(write_head(tmp_path / "odd", ({}, {"w": np.float32([1, np.nan])})))
    for name, cause in (("w", "NaN"), ("v", "has no tensor v")):
        with pytest.raises(ModelFileError, match=cause):
            odd.tensor(name)
