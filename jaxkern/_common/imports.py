"""Acts on an optional package when the program imports it, so that `import jaxkern` never has to."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

type Action = Callable[[ModuleType], None]

_waiting: dict[str, list[Action]] = {}


def when_imported(name: str, action: Action) -> None:
    """Calls `action(module)` now if the module has been imported, or else as soon as it has."""
    if (module := sys.modules.get(name)) is not None:
        action(module)
        return
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
    _waiting.setdefault(name, []).append(action)


class _Finder:
    """Leaves the finding to the other finders, and adds the actions to the loader of a module that has some."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (actions := _waiting.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _waiting[name] = actions  # Finding is not yet importing.
        if spec is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        for action in _waiting.pop(module.__name__, ()):
            action(module)
