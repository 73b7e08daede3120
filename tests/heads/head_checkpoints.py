"""Writes tiny heads with random weights, as safetensors and in the format of `torch.save`."""

import io
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from unittest import mock

import numpy as np
from safetensors.numpy import save_file
from tiny import N_VOCAB

WIDTH = 256  # of the tiny models
_STORAGES = {"f4": "Float", "f2": "Half", "u2": "BFloat16", "i8": "Long", "b1": "Bool"}


def noise(*shape, seed=0):
    return (0.05 * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float16)


def medusa(width=WIDTH, n_vocab=N_VOCAB, seed=0):
    """The original layout, whose config gives no sizes."""
    shapes = {"0.linear.weight": (width, width), "0.linear.bias": (width,), "1.weight": (n_vocab, width)}
    tensors = {f"{n}.{key}": noise(*shape, seed=seed + n) for n in range(2) for key, shape in shapes.items()}
    return {"medusa_num_heads": 2, "medusa_num_layers": 1}, tensors


def eagle(third=False, **changes):
    """Both generations are published with the config of a Llama."""
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config |= {"hidden_size": WIDTH, "vocab_size": N_VOCAB, "intermediate_size": 64, "num_attention_heads": 4}
    layer = "midlayer" if third else "layers.0"
    shapes = {"fc": (WIDTH, (2 + third) * WIDTH), f"{layer}.post_attention_layernorm": (WIDTH,)}
    shapes |= {f"{layer}.self_attn.{part}_proj": (WIDTH, (1 + third) * WIDTH) for part in "qkv"}
    shapes |= {f"{layer}.self_attn.o_proj": (WIDTH, WIDTH), f"{layer}.mlp.down_proj": (WIDTH, 64)}
    shapes |= {f"{layer}.mlp.{part}_proj": (64, WIDTH) for part in ("gate", "up")}
    if third:
        shapes |= dict.fromkeys(("norm", "midlayer.hidden_norm", "midlayer.input_layernorm"), (WIDTH,))
        shapes["lm_head"] = (N_VOCAB, WIDTH)
    return config | changes, {f"{name}.weight": noise(*shape) for name, shape in shapes.items()}


def write_head(folder, head, file="model.safetensors", shards=1):
    config, tensors = head
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    stem, _, suffix = file.rpartition(".")
    for shard in range(shards):
        path = folder / (f"{stem}-{shard + 1:05}-of-{shards:05}.{suffix}" if shards > 1 else file)
        part = dict(list(tensors.items())[shard::shards])
        save_file(part, path) if suffix == "safetensors" else torch_save(part, path)
    return folder


@dataclass
class View:
    """A tensor laid over a flat storage. A storage of uint16 stands for bfloat16."""

    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


def torch_save(value, path, protocol=2):
    """Python's own pickler, with stand-ins under torch's names. Arrays and `View`s become tensors."""
    torch, utils, storages = types.ModuleType("torch"), types.ModuleType("torch._utils"), []
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    for kind in _STORAGES.values():
        setattr(torch, f"{kind}Storage", type(f"{kind}Storage", (), {"__module__": "torch"}))

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if not isinstance(item, types.SimpleNamespace):
                return None
            storages.append(item.flat)
            kind = getattr(torch, f"{_STORAGES[item.flat.dtype.str[1:]]}Storage")
            return "storage", kind, str(len(storages) - 1), "cpu", item.flat.size

        def reducer_override(self, item):
            if isinstance(item, np.ndarray):
                item = View(item.ravel(), 0, item.shape, tuple(n // item.itemsize for n in item.strides))
            if not isinstance(item, View):
                return NotImplemented
            storage = types.SimpleNamespace(flat=item.storage)
            return utils._rebuild_tensor_v2, (
                storage,
                item.offset,
                item.shape,
                item.strides,
                False,
                OrderedDict(),
            )

    data = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(data, protocol).dump(value)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("head/data.pkl", data.getvalue())
        for key, flat in enumerate(storages):
            archive.writestr(f"head/data/{key}", flat.tobytes())
    return path
