"""Registers the dataclasses that users hold: as pytrees, with `jax.export`, and with Flax's serialisation.

Orbax needs only the first. The other two store the static fields as JSON, by name, so a file still opens after a class
has gained a field with a default.
"""

import base64
import dataclasses
import functools
import json
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from jaxkern._common import imports

_STATIC = "static"  # The key of the static fields in a Flax state dict.


def register[T](cls: type[T]) -> type[T]:
    """`jax.tree_util.register_dataclass`, for a class that can be saved."""
    jax.tree_util.register_dataclass(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    static, data = ([f.name for f in fields if f.metadata.get("static", False) == kind] for kind in (True, False))
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=_name(cls),
        serialize_auxdata=lambda values: _dumps(dict(zip(static, values, strict=True))),
        deserialize_auxdata=_loads,
        from_children=lambda values, children: cls(**dict(zip(data, children, strict=False)), **values),
    )
    imports.when_imported("flax.serialization", functools.partial(_register_with_flax, cls, data, static))
    return cls


def _register_with_flax(cls: type, data: Sequence[str], static: Sequence[str], flax: ModuleType) -> None:
    """The static fields go with the arrays, since they say what the bytes of a quantised one mean."""

    def save(node: Any) -> dict[str, Any]:
        state = {name: flax.to_state_dict(getattr(node, name)) for name in data}
        if static:
            state[_STATIC] = np.frombuffer(_dumps({name: getattr(node, name) for name in static}), np.uint8)
        return state

    def restore(target: Any, state: dict[str, Any]) -> Any:
        if set(state) - {_STATIC} != set(data):
            raise ValueError(
                f"the saved state at {flax.current_path()} has {sorted(state)}; a {cls.__name__} needs {sorted(data)}"
            )
        fields = {name: flax.from_state_dict(getattr(target, name), state[name], name=name) for name in data}
        saved = _loads(np.asarray(state[_STATIC]).tobytes()) if _STATIC in state else {}
        return dataclasses.replace(target, **fields, **saved)

    flax.register_serialization_state(cls, save, restore)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _dumps(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, default=_to_json).encode()


def _to_json(value: Any) -> Any:
    """A weight's format, a model's config, a bundle's tree, a NumPy number or a dtype."""
    if isinstance(value, jax.tree_util.PyTreeDef):  # Only an export can write one that has other libraries' classes.
        exported = jax.export.export(jax.jit(lambda: value.unflatten([0] * value.num_leaves)), platforms=["cpu"])()
        return {"class": "tree", "export": base64.b64encode(exported.serialize()).decode()}
    if dataclasses.is_dataclass(value):
        return {"class": _name(type(value))} | {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        return value.item()
    return {"class": "dtype", "name": jnp.dtype(value).name}


def _loads(text: bytes) -> dict[str, Any]:
    return json.loads(text, object_hook=_from_json)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _from_json(saved: dict[str, Any]) -> Any:
    fields = {key: _hashable(value) for key, value in saved.items()}
    if (name := fields.pop("class", None)) is None:
        return fields
    if name == "dtype":
        return jnp.dtype(fields["name"])
    if name == "tree":
        return jax.export.deserialize(bytearray(base64.b64decode(fields["export"]))).out_tree
    module, _, attribute = name.rpartition(".")
    cls: Any = getattr(sys.modules.get(module), attribute, None) if module.startswith("jaxkern.") else None
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls) and _name(cls) == name):
        raise ValueError(f"the saved tree has a {name!r}, which this release of jaxkern does not know")
    return cls(**fields)
