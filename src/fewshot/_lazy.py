"""Importing a package's names only when they are first used."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence


def export_lazily(
    package: str, names_by_module: Mapping[str, Sequence[str]], modules: Sequence[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return the ``__getattr__`` and the ``__dir__`` of a package.

    Hide them from type checkers, which would otherwise accept any name, even a misspelt one.

    Args:
        package: The package's full name.
        names_by_module: For each of the package's modules, the names to take from it.
        modules: The modules that are themselves attributes of the package.
    """
    module_of = {name: module for module, names in names_by_module.items() for name in names}

    def get_attribute(name: str) -> object:
        if name in modules:
            return importlib.import_module(f"{package}.{name}")
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"{package}.{module_of[name]}"), name)
        setattr(sys.modules[package], name, value)  # Python then finds it without this function.
        return value

    def list_attributes() -> list[str]:
        public_modules = [name for name in modules if not name.startswith("_")]
        return sorted([*sys.modules[package].__all__, *public_modules])

    return get_attribute, list_attributes
