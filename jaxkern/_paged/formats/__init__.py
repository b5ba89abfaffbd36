"""The quantised cache formats. To add one, write a `Format` and list it here. Their bytes must never change."""

from jaxkern._paged.formats.base import Format
from jaxkern._paged.formats.floats import Fp8, Turbo8
from jaxkern._paged.formats.levels import Nvfp4, Turbo2, Turbo3, Turbo4

QUANTIZED: dict[str, Format] = {f.name: f for f in (Fp8(), Nvfp4(), Turbo8(), Turbo4(), Turbo3(), Turbo2())}
