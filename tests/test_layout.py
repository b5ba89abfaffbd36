"""What import-linter, which checks the layers, does not."""

import ast
from pathlib import Path

import jaxkern


def borrowed(tree):
    """The underscore names that a module takes from another."""
    imports = [
        alias for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names
    ]
    names, bound = [alias.name for alias in imports], {alias.asname or alias.name for alias in imports}
    names += [x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute) and getattr(x.value, "id", None) in bound]
    public = "_fields", "_make"  # Of a named tuple.
    return [name for name in names if name[0] == "_" and name[:2] != "__" and name not in public]


def test_no_module_uses_the_underscore_names_of_another():
    assert borrowed(ast.parse("from a import _b, c\nc._d(c._fields)")) == ["_b", "_d"]
    found = {path: borrowed(ast.parse(path.read_bytes())) for path in Path(jaxkern.__file__).parent.rglob("*.py")}
    assert not {path: names for path, names in found.items() if names}
