"""Reads GGUF files, through the `gguf` package."""

import collections
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._common import checks
from jaxkern._weights import gguf_header
from jaxkern._weights.weight import QuantizedWeight

_PROGRESS_BYTES = 256 << 20
_PACKED_TYPES = ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_PLAIN_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")


def load_gguf(
    path: str | os.PathLike[str],
    *,
    names: Iterable[str] | Callable[[str], bool] | None = None,
    dense_dtype: DTypeLike = jnp.float32,
    progress: bool | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Loads a GGUF file's tensors onto the default device. Needs the `gguf` extra.

    The file is memory-mapped, and only the tensors asked for are read.

    Args:
        path: the file.
        names: the tensors to load, or a function that picks them by name; all by default.
        dense_dtype: what quantised types other than Q3_K, Q4_K, Q5_K, Q6_K and Q8_0 are decoded to, with one warning.
        progress: whether to show a bar on stderr; by default, from 256 MB on.

    Returns:
        The tensors by name, each a `QuantizedWeight` or an array, with matrices as `[..., out, in]`; and the metadata
        by key, as Python numbers, strings and lists.

    Raises:
        ValueError: the file is not GGUF, is truncated or damaged, or lacks a tensor that `names` lists.
    """
    try:
        import gguf
        import tqdm
    except ImportError as error:
        raise ImportError("load_gguf needs the gguf package: pip install gguf") from error

    path = os.fspath(path)
    checks.float_dtype("dense_dtype", jnp.dtype(dense_dtype))
    try:
        gguf_header.check(path, {int(kind): sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items()})
        reader = gguf.GGUFReader(path)
    except (ValueError, KeyError) as error:  # The package raises KeyError for a repeated key.
        raise ValueError(f"cannot load {path}: {error}") from None
    chosen = _choose(path, reader.tensors, names)
    decoded = [t for t in chosen if t.tensor_type.name not in _PLAIN_TYPES and not _stays_packed(t)]
    for tensor in decoded:  # Before the long part.
        try:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[tensor.tensor_type][1], np.uint8), tensor.tensor_type)
        except NotImplementedError:
            cause = f"tensor {tensor.name!r} has type {tensor.tensor_type.name}, which the gguf package cannot decode"
            raise ValueError(f"cannot load {path}: {cause}") from None

    total = sum(int(tensor.n_bytes) for tensor in chosen)
    shown = total >= _PROGRESS_BYTES if progress is None else checks.flag("progress", progress)
    tensors = {}
    with tqdm.tqdm(total=total, desc=os.path.basename(path), unit="B", unit_scale=True, disable=not shown) as bar:
        for tensor in chosen:
            tensors[tensor.name] = jax.block_until_ready(_load(tensor, gguf.dequantize, dense_dtype))
            bar.update(int(tensor.n_bytes))
    if decoded:
        warnings.warn(f"{path}: decoded to dense {jnp.dtype(dense_dtype)}: {_listing(decoded)}", stacklevel=2)
    text = gguf.GGUFValueType.STRING
    metadata = {key: _value(field, text) for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return tensors, metadata


def _choose(path: str, tensors: list[Any], names: Any) -> list[Any]:
    if names is None or callable(names):
        return [tensor for tensor in tensors if names is None or names(tensor.name)]
    wanted = dict.fromkeys([names] if isinstance(names, str) else names)
    present = {tensor.name for tensor in tensors}
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"cannot load {path}: it has no tensor called {', '.join(map(repr, missing))}")
    return [tensor for tensor in tensors if tensor.name in wanted]


def _stays_packed(tensor: Any) -> bool:
    return tensor.tensor_type.name in _PACKED_TYPES and tensor.data.ndim >= 2 and tensor.data.size > 0


def _load(tensor: Any, dequantize: Callable[..., np.ndarray], dense_dtype: DTypeLike) -> Any:
    kind, data = tensor.tensor_type, np.asarray(tensor.data)
    if _stays_packed(tensor):
        return QuantizedWeight.from_gguf(data, kind.name)
    if kind.name not in _PLAIN_TYPES:
        return jnp.asarray(dequantize(data, kind).astype(dense_dtype))
    # Copied, or on a CPU the array could go on pointing into the file.
    values = np.array(data.view(jnp.bfloat16) if kind.name == "BF16" else data)
    # JAX would narrow 64-bit values unless x64 is on.
    return jnp.asarray(values) if jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype else values


def _listing(tensors: list[Any]) -> str:
    by_type = collections.defaultdict(list)
    for tensor in tensors:
        by_type[tensor.tensor_type.name].append(repr(tensor.name))
    return "; ".join(f"{kind} ({', '.join(names)})" for kind, names in by_type.items())


def _value(field: Any, text: Any) -> Any:
    if field.types[-1] != text:
        return field.contents()
    # Some vocabularies hold tokens that are not UTF-8. Their bytes survive as surrogates.
    strings = [field.parts[i].tobytes().decode(errors="surrogateescape") for i in field.data]
    return strings if len(field.types) > 1 else strings[0]
