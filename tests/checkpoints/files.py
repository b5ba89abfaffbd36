"""Writes small Hugging Face folders."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy

DATA = Path(__file__).parent / "data"
INDEX = "model.safetensors.index.json"


def shard_name(number, count):
    return f"model-{number:05}-of-{count:05}.safetensors"


def write(folder, tensors, config=None, shards=1):
    """Tensors are dealt to the shards in turn, which parts a weight from its scale."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {}))
    files = ["model.safetensors"] if shards == 1 else [shard_name(n + 1, shards) for n in range(shards)]
    places = {name: files[i % shards] for i, name in enumerate(tensors)}
    for file in files:
        own = {name: np.array(x, order="C") for name, x in tensors.items() if places[name] == file}
        safetensors.numpy.save_file(own, folder / file, metadata={"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
