"""GGUF models that are split over files called `NAME-00001-of-00003.gguf` and so on."""

import re
from pathlib import Path

from jaxkern._checkpoints import gguf_header
from jaxkern._checkpoints.gguf_header import Header, Tensor


def position(header: Header) -> tuple[int, int]:
    """Which part this is, from 0, and of how many. A file that was merged again says that it has no parts."""
    number, count = header.metadata.get("split.no", 0), header.metadata.get("split.count", 1)
    if count in (0, 1):
        return 0, 1
    if type(number) is not int or type(count) is not int or not 0 <= number < count:
        raise ValueError("it is damaged: split.no and split.count should be integers, the first under the second")
    return number, count


def all_tensors(path: Path, header: Header) -> dict[str, Tensor]:
    """The tensors of every part of the model that this file belongs to."""
    own, count = position(header)
    if count == 1:
        return header.tensors
    ending = lambda number: f"-{number + 1:05}-of-{count:05}.gguf"
    if not (match := re.fullmatch(f"(.*){re.escape(ending(own))}", path.name, re.DOTALL)):
        raise ValueError(f"it is part {own + 1} of {count}; to find the others, its name has to end in {ending(own)}")

    tensors: dict[str, Tensor] = {}
    for number in range(count):
        part = header if number == own else _part(path.with_name(match[1] + ending(number)), number, count)
        for name, tensor in part.tensors.items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(f"tensor {name!r} is in both {tensors[name].path.name} and {tensor.path.name}")
    if header.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ValueError(f"its parts hold {len(tensors)} tensors, which is not split.tensors.count: they do not match")
    return tensors


def _part(path: Path, number: int, count: int) -> Header:
    where = f"part {number + 1} of {count}, {path.name}"
    try:
        header = gguf_header.read(path)
        if (found := position(header)) != (number, count):
            raise ValueError(f"it says that it is part {found[0] + 1} of {found[1]}")
    except FileNotFoundError:
        raise ValueError(f"{where}, is missing") from None
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return header
