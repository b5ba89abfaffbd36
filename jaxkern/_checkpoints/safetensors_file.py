"""Finds the tensors in a safetensors file, and reads them one at a time.

The safetensors package validates the file. The bytes are read here, since its NumPy and Flax loaders lack FP8.
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

_MAX_HEADER = 100_000_000  # The safetensors package's own limit.
_LFS_POINTER = b"version https://git-lfs"
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    nbytes: int

    def read(self) -> np.ndarray:
        """A copy in host memory. A memory map would keep the pages of every shard resident."""
        tensor = f"the tensor {self.name!r} in {self.path.name}"
        if self.dtype not in _DTYPES:
            raise ValueError(f"{tensor} has the type {self.dtype}, which is not supported")
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.start)
        try:
            return data.view(_DTYPES[self.dtype]).reshape(self.shape)
        except ValueError as error:  # The file has shrunk since it was opened, or NumPy cannot hold the shape.
            raise ValueError(f"{tensor} cannot be read: {error}") from None


def entries(path: Path) -> dict[str, Entry]:
    """The file's tensors, in the order of their bytes. No tensor is read."""
    import safetensors

    try:
        start, header = _header(path)
        try:
            safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(_blame(header, path.stat().st_size - start) or f"its header is invalid: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path.name} is damaged: {error}") from None
    found = []
    for name, item in header.items():
        if not isinstance(item, dict) or not isinstance(item["dtype"], str):  # The package takes other spellings too.
            raise ValueError(f"{path.name} is damaged: its header's entry for the tensor {name!r} is malformed")
        first, end = item["data_offsets"]
        found.append(Entry(path, name, item["dtype"], tuple(item["shape"]), start + first, end - first))
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.start)}


def parse_json(data: bytes) -> dict[str, Any]:
    """A JSON object. An error's message says what is wrong with "it"."""
    _refuse_pointer(data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it holds invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"it holds a JSON {type(value).__name__}, where an object should be")
    return value


def _refuse_pointer(data: bytes) -> None:
    if data.startswith(_LFS_POINTER):
        raise ValueError("it is a Git LFS pointer, not the file itself; run `git lfs pull`")


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the header's entries, not yet validated."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(len(_LFS_POINTER))
        _refuse_pointer(head)
        length = int.from_bytes(head[:8], "little")
        if size < 8 + length or length > _MAX_HEADER:
            raise ValueError(
                f"it has {size} bytes and claims a header of {length}, so it is cut off or not a safetensors file"
            )
        file.seek(8)
        header = parse_json(file.read(length))
    header.pop("__metadata__", None)
    return 8 + length, header


def _blame(header: dict[str, Any], held: int) -> str | None:
    """Finds the tensor that made the package refuse a file, which its own messages seldom name."""
    beyond = []
    for name, item in header.items():
        match item:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(end)]} if len(
                shape
            ) <= 64 and all(isinstance(size, int) for size in shape):
                if dtype in _DTYPES and math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize != end - first:
                    return f"the tensor {name!r} has {end - first} bytes, which does not fit {dtype} of shape {shape}"
                if end > held:
                    beyond.append((end, name))
            case _:
                return f"its header's entry for the tensor {name!r} is malformed"
    if not beyond:
        return None
    end, name = min(beyond)
    return f"it is cut off: the tensor {name!r} ends at byte {end} of the data, and the file holds {held}"
