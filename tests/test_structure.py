"""Rules for the package's code that neither ruff nor import-linter can check."""

import ast
from collections import defaultdict
from pathlib import Path

import pgflowq

# Attributes of libraries' objects, whose names one of our packages happens to use as well.
LIBRARY_NAMES = {"_fields", "_parents", "_pool", "_state"}


def foreign_private_names(root):
    """Each place where a package uses a private name that only another package defines.

    Modules of one package may share private names, and those of libraries are not ours to judge.
    """
    defined_in, uses = defaultdict(set), []
    for path in sorted(root.rglob("*.py")):
        module = path.relative_to(root)
        package = module.parts[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(attr=name, value=ast.Name(id="self" | "cls"), ctx=ast.Store())
                ):
                    defined_in[name].add(package)
                case ast.Attribute(attr=name) | ast.alias(name=name):
                    uses.append((name, package, f"{module}:{node.lineno} uses {name}"))
    return [
        place
        for name, package, place in uses
        if name.startswith("_") and not name.endswith("__") and name not in LIBRARY_NAMES
        if defined_in[name] and package not in defined_in[name]
    ]


def test_no_package_uses_the_private_names_of_another():
    assert foreign_private_names(Path(pgflowq.__file__).parent) == []


def test_a_private_name_is_reported_only_outside_its_package(tmp_path):
    for name, source in {
        "owner/app.py": "class App:\n    def __init__(self): self._flows = {}",
        "owner/door.py": "app._flows",
        "other/reader.py": "app._flows, library._cache",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    assert foreign_private_names(tmp_path) == ["other/reader.py:1 uses _flows"]
