"""Finds a Hugging Face checkpoint's config and shards, in a folder or on the hub."""

import glob
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any

from jaxkern._checkpoints import safetensors_file
from jaxkern._checkpoints.safetensors_file import Entry

_CONFIG, _INDEX, _SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_MODELOPT_CONFIG, _GPTQ_CONFIG = "hf_quant_config.json", "quantize_config.json"


def locate(source: str | os.PathLike[str], files: list[str] | None = None) -> Path:
    """The checkpoint's folder. A string that is no folder, and looks like a name on the hub, is downloaded.

    `files` are those to download, in place of the weights and their settings.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise ValueError(f"it is a file; give the folder that holds {_CONFIG} and the safetensors files")
    if not isinstance(source, str) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError("there is no such folder")
    return _download(source, files)


def _download(name: str, files: list[str] | None) -> Path:
    import huggingface_hub

    try:
        small = [_CONFIG, _INDEX, _MODELOPT_CONFIG, _GPTQ_CONFIG, "generation_config.json"]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files or [*small, _SINGLE]))
        # Some releases of the package go online for a named commit, even if its files are all cached.
        absent = [] if files else [shard for shard in set(_index(folder).values()) if not (folder / shard).is_file()]
        if absent:  # From the same commit, which names the folder.
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=[*map(glob.escape, absent)])
    except OSError as error:  # The package's errors for a name or a connection derive from it.
        raise ValueError(f"there is no such folder, and fetching it from the hub failed: {error}") from error
    return folder


def config(folder: Path) -> dict[str, Any]:
    """`config.json`. If the quantiser kept its settings in a file of its own, they become `quantization_config`."""
    if not (folder / _CONFIG).is_file():
        raise ValueError(f"it has no {_CONFIG}")
    values = _json(folder / _CONFIG)
    declared = values.get("quantization_config") or {}
    if isinstance(declared, dict) and "quant_method" not in declared:
        if (folder / _MODELOPT_CONFIG).is_file():
            values["quantization_config"] = {"quant_method": "modelopt"} | _json(folder / _MODELOPT_CONFIG)
        elif (folder / _GPTQ_CONFIG).is_file():
            values["quantization_config"] = {"quant_method": "gptq"} | _json(folder / _GPTQ_CONFIG)
    return values


def entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of every shard. All the headers are checked, so that a bad last shard is found at once."""
    index = _index(folder)
    shards = sorted(set(index.values())) or _unindexed(folder)
    for shard in shards:
        if not (folder / shard).is_file():
            holds = next((f", which should hold {name!r}," for name in index if index[name] == shard), "")
            raise ValueError(f"the shard {shard}{holds} is missing")
    found: dict[str, Entry] = {}
    for shard in shards:
        for name, entry in safetensors_file.entries(folder / shard).items():
            if name in found and name not in index:
                raise ValueError(f"the tensor {name!r} is in both {found[name].path.name} and {shard}")
            if index.get(name, shard) == shard:
                found[name] = entry
    for name, shard in index.items():
        if name not in found:
            raise ValueError(f"{_INDEX} puts the tensor {name!r} in {shard}, which does not hold it")
    return found


def optional_json(path: Path) -> dict[str, Any]:
    """A file of settings, which is empty if it is absent."""
    return _json(path) if path.is_file() else {}


def _json(path: Path) -> dict[str, Any]:
    try:
        return safetensors_file.parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None


def _index(folder: Path) -> dict[str, str]:
    """Each tensor's shard, or nothing if no index applies."""
    if not (folder / _INDEX).is_file():
        return {}
    index = _json(folder / _INDEX).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{_INDEX} is damaged: it has no weight_map from tensors to files")
    for name, shard in index.items():
        if not isinstance(shard, str) or shard.startswith("/") or ".." in PurePosixPath(shard).parts:
            raise ValueError(f"{_INDEX} puts the tensor {name!r} in {shard!r}; that should be a file in the folder")
    # Saving one file over a sharded model can leave the old index behind. transformers then reads the one file too.
    return {} if (folder / _SINGLE).is_file() and _SINGLE not in index.values() else index


def _unindexed(folder: Path) -> list[str]:
    if (folder / _SINGLE).exists():
        return [_SINGLE]
    present = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
    if not present:
        raise ValueError("it has no safetensors file; other kinds, such as pytorch_model.bin, are not read")
    numbered = (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name) for name in present)
    series = {match.groups() for match in numbered if match}
    promised = (f"{stem}-{n + 1:05}-of-{count}.safetensors" for stem, count in series for n in range(int(count)))
    return sorted({*present, *promised})
