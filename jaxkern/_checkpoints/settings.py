"""Reads a checkpoint's settings, and refuses those that nothing applied."""

import copy
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

from jaxkern._common import checks

_REQUIRED: Any = object()


class Settings:
    """A `config.json` or a GGUF file's metadata, which remembers the keys that were read. A null counts as absent.

    settings = Settings("config", config)
    eps = settings.number("rms_norm_eps", 1e-6)
    settings.finish("linear_.*", skip=["linear_dt_min"])
    """

    def __init__(self, source: str, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"{source} is {type(values).__name__}; it should be a dict")
        self.source, self._values, self._prefix = source, values, ""
        self._read: set[str] = set()

    def under(self, prefix: str) -> Self:
        """The keys that start with `prefix`, such as `"qwen35."`. What is read there counts here too."""
        view = copy.copy(self)
        view._prefix += prefix
        return view

    def section(self, key: str) -> "Settings":
        """A nested dict, which is empty if the key is absent."""
        return Settings(self.name(key), self.get(key, {}))

    def sections(self) -> list["Settings"]:
        """Every value, each a nested dict."""
        return [self.section(key) for key in self._values]

    def name(self, key: str) -> str:
        """How a message refers to a key."""
        return f"{self.source}'s {self._prefix}{key}"

    def __contains__(self, key: str) -> bool:
        return self._values.get(self._prefix + key) is not None

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(self._prefix + key)
        if key in self:
            return self._values[self._prefix + key]
        if default is _REQUIRED:
            raise ValueError(f"{self.source} has no {self._prefix + key!r}")
        return default

    def integer(self, key: str, default: int = _REQUIRED, *, minimum: int = 1) -> int:
        return checks.integer(self.name(key), self.get(key, default), minimum)

    def number(self, key: str, default: float = _REQUIRED) -> float:
        """A positive number."""
        return checks.number(self.name(key), self.get(key, default), positive=True)

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        return checks.flag(self.name(key), self.get(key, default))

    def choice[T](self, key: str, options: Collection[T], default: T = _REQUIRED) -> T:
        value = self.get(key, default)
        if value not in tuple(options):  # A tuple, as a value from a file may not be hashable.
            wanted = " or ".join(map(repr, options))
            raise ValueError(f"{self.name(key)} is {reprlib.repr(value)}; it should be {wanted}")
        return value

    def forbid(self, *keys: str) -> None:
        """Refuses features that we lack, unless they are switched off."""
        for key in keys:
            if value := self.get(key, None):
                raise ValueError(f"{self.name(key)} is {reprlib.repr(value)}, which is not supported")

    def finish(self, scope: str = ".*", *, skip: Iterable[str] = ()) -> None:
        """Refuses any key that matches `scope`, was not read and is not in `skip`. Both are regular expressions."""
        keys = [key for key, value in self._values.items() if value is not None and key not in self._read]
        if left := [key for key in unaccounted(keys, self._prefix, skip) if re.fullmatch(scope, key, re.DOTALL)]:
            raise ValueError(
                f"{self.source} has {listing([self._prefix + key for key in left])}, "
                "which jaxkern does not apply, and which may change the result"
            )


def unaccounted(names: Iterable[str], prefix: str, skip: Iterable[str]) -> list[str]:
    """What follows `prefix` in each name that has it, unless a pattern in `skip` matches all of that."""
    patterns = [re.compile(pattern) for pattern in skip]
    rests = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return [rest for rest in rests if not any(pattern.fullmatch(rest) for pattern in patterns)]


def listing(names: list[str], most: int = 4) -> str:
    return ", ".join(map(repr, names[:most])) + f" and {len(names) - most} more" * (len(names) > most)
