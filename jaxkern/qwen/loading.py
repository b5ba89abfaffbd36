"""Reads a model from a Hugging Face folder or a GGUF file."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkern
from jaxkern import GatedDeltaNetParams
from jaxkern._checkpoints import gguf_header, gguf_parts, hf_folder, rows
from jaxkern._checkpoints.hf import open_hf
from jaxkern._checkpoints.tensors import KV_SCALES, Tensors
from jaxkern._common import promotion
from jaxkern._common.floats import wide_dtype
from jaxkern.qwen import gguf_config
from jaxkern.qwen.config import LINEAR, Config, indices
from jaxkern.qwen.model import MLP, Attention, Layer, Matrix, Model, MoE, cast, dtype_name, is_dense

# The only tensors that are left out: the vision model, the draft layers, and RoPE's frequencies.
SKIPPED_HF = r"(.*\.)?(visual|mtp)\..*|.*\.rotary_emb\.inv_freq"
SKIPPED_GGUF = r"(v|mm|mtp)\..*"


@promotion.standard
def load(source: str | os.PathLike[str], *, dtype: DTypeLike = jnp.bfloat16, progress: bool | None = None) -> Model:
    """Loads a Qwen3.5, Qwen3.5-MoE or Qwen3-Next text model onto the default device.

    Args:
        source: a Hugging Face folder, a name on the hub, or a GGUF file (the first part, if it is split).
        dtype: of the activations and the dense matrices. Quantised ones stay packed, and vectors are float32.
        progress: whether to show a bar on stderr; by default, from 256 MB on.

    Raises:
        ValueError: it is another kind of model, is damaged, or has a tensor or setting that is not applied here.
        MemoryError: its weights are larger than the device's free memory.
    """
    return (_load_gguf if is_gguf(source) else _load_hf)(source, dtype_name(dtype), progress)


def is_gguf(source: str | os.PathLike[str]) -> bool:
    """Any file counts, since Ollama's have no suffix. Those of a Hugging Face folder get its loader's message."""
    path = Path(source).expanduser()
    return (
        path.suffix not in (".json", ".safetensors") if path.is_file() else path.suffix == ".gguf" and not path.is_dir()
    )


def read_config(source: str | os.PathLike[str]) -> Config:
    """A model's config, without reading or downloading its weights."""
    if is_gguf(source):
        return _gguf_header(source)[0]
    with _blaming(source):
        folder = hf_folder.locate(source, files=["config.json", "generation_config.json"])
        config = Config.from_dict(hf_folder.config(folder))
        ends = hf_folder.optional_json(folder / "generation_config.json").get("eos_token_id")
        ends = config.eos_token_id + indices("generation_config.json's eos_token_id", ends)
        return dataclasses.replace(config, eos_token_id=tuple(dict.fromkeys(ends)))


@contextlib.contextmanager
def _blaming(source: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {os.fspath(source)}: {error}") from None


def _load_hf(source: str | os.PathLike[str], dtype: str, progress: bool | None) -> Model:
    config = read_config(source)
    with open_hf(source) as (shards, settings):
        wanted = {name: entry for name, entry in shards.entries.items() if not re.fullmatch(SKIPPED_HF, name)}
        _check_room(source, sum(_loaded_bytes(entry, dtype) for entry in wanted.values()))
        shards.show_progress(progress, wanted)
        return _from_hf(config, Tensors(shards, config=settings), settings, dtype)


def _from_hf(c: Config, found: Tensors, settings: Mapping[str, Any], dtype: str) -> Model:
    text = Tensors(found, "model.language_model" if found.has_matrix("model.language_model.embed_tokens") else "model")
    norm = lambda at, name, size: 1 + at.array(f"{name}.weight", size).astype(wide_dtype(dtype))

    def mixer(at: Tensors, kind: str) -> GatedDeltaNetParams | Attention:
        if kind == LINEAR:
            return GatedDeltaNetParams.from_hf({**(settings.get("text_config") or settings), **c.to_dict()}, at)
        names = "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"
        return _attention(c, at, norm, "input_layernorm", *(f"self_attn.{name}" for name in names))

    def moe(at: Tensors) -> MoE:
        gate, up, down = at.experts("mlp.experts", c.num_experts, c.moe_intermediate_size, c.hidden_size)
        return MoE(
            router=at.matrix("mlp.gate", c.num_experts, c.hidden_size),
            experts=MLP(gate_proj=gate, up_proj=up, down_proj=down),
            shared=_mlp(c, at, "mlp.shared_expert.{}_proj", c.shared_expert_intermediate_size),
            shared_gate=at.matrix("mlp.shared_expert_gate", 1, c.hidden_size),
        )

    def layer(i: int, kind: str) -> Layer:
        at = Tensors(text, f"layers.{i}")
        mlp = _mlp(c, at, "mlp.{}_proj", c.intermediate_size) if i in c.mlp_only_layers else moe(at)
        return Layer(mixer=mixer(at, kind), mlp_norm=norm(at, "post_attention_layernorm", c.hidden_size), mlp=mlp)

    embedding: Matrix = cast(text.matrix("embed_tokens", c.vocab_size, c.hidden_size), dtype)
    head: Matrix = None
    if not c.tie_word_embeddings or found.has_matrix("lm_head"):
        head = cast(found.matrix("lm_head", c.vocab_size, c.hidden_size), dtype)
    if c.tie_word_embeddings and is_dense(head) and is_dense(embedding) and jnp.array_equal(head, embedding):
        head = None
    layers = tuple(jax.block_until_ready(cast(layer(i, kind), dtype)) for i, kind in enumerate(c.layer_types))
    last = norm(text, "norm", c.hidden_size)
    found.finish(skip=[SKIPPED_HF, KV_SCALES])
    c = dataclasses.replace(c, tie_word_embeddings=head is None)
    return Model(embedding=embedding, layers=layers, norm=last, head=head, config=c, dtype=dtype)


def _gguf_header(source: str | os.PathLike[str]) -> tuple[Config, dict[str, int]]:
    """The config, and the bytes of each tensor to load."""
    if importlib.util.find_spec("gguf") is None:
        raise ImportError("loading a GGUF file needs: pip install gguf")
    with _blaming(source):
        header = gguf_header.read(path := Path(source).expanduser())
        stored = gguf_parts.all_tensors(path, header)
        config, drafts = gguf_config.read(header.metadata, stored)
    return config, {name: x.nbytes for name, x in stored.items() if not re.fullmatch(f"{SKIPPED_GGUF}|{drafts}", name)}


def _load_gguf(source: str | os.PathLike[str], dtype: str, progress: bool | None) -> Model:
    path, (config, sizes) = Path(source).expanduser(), _gguf_header(source)
    _check_room(source, sum(sizes.values()))
    tensors, metadata = jaxkern.load_gguf(path, names=sizes, keep_packed=True, dense_dtype=dtype, progress=progress)
    with _blaming(source):
        return _from_gguf(config, tensors, metadata, dtype)


def _from_gguf(c: Config, tensors: dict[str, Any], metadata: Mapping[str, Any], dtype: str) -> Model:
    """It empties `tensors` as it goes, so that only one layer is held twice."""
    found = Tensors(tensors)
    norm = lambda at, name, size: at.array(f"{name}.weight", size).astype(wide_dtype(dtype))

    def moe(at: Tensors) -> MoE:
        count, inner, hidden = c.num_experts, c.moe_intermediate_size, c.hidden_size
        if at.has_matrix("ffn_gate_up_exps"):
            both = at.matrix("ffn_gate_up_exps", count, 2 * inner, hidden)
            gate, up = (rows.pick(both, half) for half in np.arange(2 * inner).reshape(2, inner))
            experts = MLP(gate_proj=gate, up_proj=up, down_proj=at.matrix("ffn_down_exps", count, hidden, inner))
        else:
            experts = _mlp(c, at, "ffn_{}_exps", inner, count)
        is_flat = at.get("ffn_gate_inp_shexp.weight").ndim == 1
        shared_gate = (
            at.matrix("ffn_gate_inp_shexp", hidden)[None] if is_flat else at.matrix("ffn_gate_inp_shexp", 1, hidden)
        )
        shared = _mlp(c, at, "ffn_{}_shexp", c.shared_expert_intermediate_size)
        return MoE(
            router=at.matrix("ffn_gate_inp", count, hidden), experts=experts, shared=shared, shared_gate=shared_gate
        )

    def layer(i: int, kind: str) -> Layer:
        at = Tensors(found, f"blk.{i}")
        names = (f"attn_{part}" for part in ("norm", "q", "k", "v", "output", "q_norm", "k_norm"))
        mixer = GatedDeltaNetParams.from_gguf(metadata, at) if kind == LINEAR else _attention(c, at, norm, *names)
        mlp = _mlp(c, at, "ffn_{}", c.intermediate_size) if i in c.mlp_only_layers else moe(at)
        result = Layer(mixer=mixer, mlp_norm=norm(at, "post_attention_norm", c.hidden_size), mlp=mlp)
        at.finish()
        for name in [name for name in tensors if name.startswith(at.prefix)]:
            del tensors[name]
        return jax.block_until_ready(cast(result, dtype))

    table = lambda name: cast(found.matrix(name, c.vocab_size, c.hidden_size), dtype)
    layers = tuple(layer(i, kind) for i, kind in enumerate(c.layer_types))
    embedding, head = table("token_embd"), None if c.tie_word_embeddings else table("output")
    last = norm(found, "output_norm", c.hidden_size)
    found.finish()
    return Model(embedding=embedding, layers=layers, norm=last, head=head, config=c, dtype=dtype)


def _attention(c: Config, at: Tensors, norm: Callable[[Tensors, str, int], jax.Array], *names: str) -> Attention:
    """In both kinds of file, each head's query rows are followed by its gate's."""
    input_norm, q, k, v, out, q_norm, k_norm = names
    order = np.arange(2 * c.num_attention_heads * c.head_dim).reshape(-1, 2, c.head_dim)
    both, keys = at.matrix(q, order.size, c.hidden_size), c.num_key_value_heads * c.head_dim
    return Attention(
        input_norm=norm(at, input_norm, c.hidden_size),
        q_proj=rows.pick(both, order[:, 0]),
        gate_proj=rows.pick(both, order[:, 1]),
        k_proj=at.matrix(k, keys, c.hidden_size),
        v_proj=at.matrix(v, keys, c.hidden_size),
        q_norm=norm(at, q_norm, c.head_dim),
        k_norm=norm(at, k_norm, c.head_dim),
        out_proj=at.matrix(out, c.hidden_size, order.size // 2),
    )


def _mlp(c: Config, at: Tensors, pattern: str, inner: int, *experts: int) -> MLP:
    matrix: Callable[..., Matrix] = lambda part, *shape: at.matrix(pattern.format(part), *experts, *shape)
    gate, up = matrix("gate", inner, c.hidden_size), matrix("up", inner, c.hidden_size)
    return MLP(gate_proj=gate, up_proj=up, down_proj=matrix("down", c.hidden_size, inner))


def _loaded_bytes(entry: Any, dtype: str) -> int:
    is_cast = entry.dtype in ("BF16", "F16", "F32", "F64")
    return math.prod(entry.shape) * jnp.dtype(dtype).itemsize if is_cast else entry.nbytes


def _check_room(source: str | os.PathLike[str], needed: int) -> None:
    device = next(iter(jnp.zeros(()).devices()))
    if "bytes_limit" in (stats := device.memory_stats() or {}):
        free = stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    elif device.platform == "cpu" and hasattr(os, "sysconf"):
        free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if 0 < free < needed:
        hint = ", or raise XLA_PYTHON_CLIENT_MEM_FRACTION from its default of 0.75" * (device.platform == "gpu")
        raise MemoryError(
            f"{source} does not fit: its weights take {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB. "
            f"Use a quantised checkpoint{hint}"
        )
