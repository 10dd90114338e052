"""The rules that keep the source easy to read: layers, packages' borders, and where torch may be.

Each rule is a function from the sources to its violations. One test runs it on fewshot, and another
plants a violation in a small example package, to show that the rule can fail.
"""

import ast
import functools
import graphlib
from pathlib import Path

import pytest

import fewshot

PACKAGE = Path(fewshot.__file__).parent
# A part is a package or a module directly in fewshot. It may import from its own layer and from
# the layers listed before it. The blocks are the exception: they do not import each other.
BLOCKS = ["samplers", "encoders", "heads", "datasets", "runtime"]
LAYERS = [
    [
        *("_core", "_display", "_sources", "_inspection", "_data", "_media", "_lazy", "_rules"),
        *("_episodes", "_processes", "_storage", "_tiles", "_validation"),
    ],
    BLOCKS,
    ["_fitted"],
    ["losses", "classifiers", "evaluation", "plots"],
    [
        *("fitting", "anomalies", "training", "recipes", "_loading", "_graphs", "export"),
        "sklearn",
    ],
    ["cli"],
    ["__init__", "__main__"],
]
LAYER_OF = {part: number for number, parts in enumerate(LAYERS) for part in parts}
WITHOUT_TORCH = [
    "_display",
    "_sources",
    "_inspection",
    "_media",
    "_rules",
    "_tiles",
    "_validation",
    "runtime",
]
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}
# A package that keeps every rule.
EXAMPLE = {
    "_core/__init__.py": "import torch",
    "_media/__init__.py": "if TYPE_CHECKING:\n    import torch\ndef convert():\n    import torch",
    "_validation.py": "__all__ = []",
    "classifiers/__init__.py": "from fewshot.classifiers._model import PrototypicalClassifier",
    "classifiers/_model.py": (
        "class PrototypicalClassifier(Base):\n    def _learn(self):\n        self._state = 1"
    ),
    "heads/__init__.py": "from fewshot.heads._ridge import ridge",
    "heads/_ridge.py": "def ridge(): ...",
    "losses.py": "from fewshot.heads import ridge\n__all__ = ['loss']",
    "plots.py": "",
    "runtime.py": "from fewshot import _media",
    "samplers.py": "__all__ = ['EpisodicSampler']",
    "training/__init__.py": "from fewshot.training._loop import train",
    "training/_loop.py": "from fewshot.training._config import Config",
    "training/_config.py": "",
}


@functools.cache
def parse(source):
    return ast.parse(source)


@functools.cache
def all_nodes(source):
    return list(ast.walk(parse(source)))


def part_of(path):
    return path.split("/")[0].removesuffix(".py")


def imports_among(nodes):
    """Yield the full dotted name of each thing that is imported, and the name that it gets."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name, alias.asname or alias.name
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "use absolute imports"
            for alias in node.names:
                yield f"{node.module}.{alias.name}", alias.asname or alias.name


def files_along(dotted_name, sources):
    """Return the files that importing a name runs, outermost first, without fewshot's __init__."""
    top, *steps = dotted_name.split(".")
    if top != "fewshot":
        return []
    stems = ["/".join(steps[:end]) for end in range(1, len(steps) + 1)]
    candidates = [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]
    return [path for path in candidates if path in sources]


def exports_of(part, sources):
    """Return a module's ``__all__``. A package also exports what its ``__init__`` imports.

    A private module exports all that it defines without an underscore.
    """
    is_package = f"{part}/__init__.py" in sources
    statements = parse(sources[f"{part}/__init__.py" if is_package else f"{part}.py"]).body
    names = set()
    if not is_package and part.startswith("_"):
        names.update(getattr(node, "name", "_") for node in statements)
        for node in statements:
            if isinstance(node, ast.Assign | ast.AnnAssign):
                names.add(ast.unparse(node).split()[0].removesuffix(":"))
    if is_package:
        lazy = [each for node in statements if isinstance(node, ast.If) for each in node.body]
        names.update(name for _, name in imports_among([*statements, *lazy]))
    for node in statements:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            names.update(ast.literal_eval(node.value))
    return {name for name in names if not name.startswith("_")}


def names_used_by(source):
    """Yield what a file takes from fewshot, as in ``["heads", "ridge"]``."""
    parts_by_alias = {}
    for dotted_name, alias in imports_among(all_nodes(source)):
        top, *steps = dotted_name.split(".")
        if top == "fewshot" and steps:
            yield steps
            if len(steps) == 1:
                parts_by_alias[alias] = steps[0]
    for node in all_nodes(source):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in parts_by_alias:
            yield [parts_by_alias[node.value.id], node.attr]


def only_private(names):
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def is_on_self(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def classes_in(source):
    return [node for node in all_nodes(source) if isinstance(node, ast.ClassDef)]


@functools.cache
def private_members_of(class_node):
    """Return the private names that a class defines in its body or assigns on ``self``."""
    names = set()
    for statement in class_node.body:
        if isinstance(statement, ast.FunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.AnnAssign):
            names.add(ast.unparse(statement.target))
        elif isinstance(statement, ast.Assign):
            names.update(map(ast.unparse, statement.targets))
    for node in ast.walk(class_node):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_on_self(node):
            names.add(node.attr)
    return only_private(names)


def private_members_defined_in(source):
    return set().union(*map(private_members_of, classes_in(source)))


def private_attributes_in(source):
    """Return every place where a file reads or writes a private member."""
    attributes = [node for node in all_nodes(source) if isinstance(node, ast.Attribute)]
    return [node for node in attributes if only_private([node.attr])]


def imports_against_the_layers(sources):
    for path, source in sources.items():
        own = part_of(path)
        assert own in LAYER_OF, f"add {own} to LAYERS"
        for part, *_ in names_used_by(source):
            both_are_blocks = part in BLOCKS and own in BLOCKS
            if part != own and (LAYER_OF[part] > LAYER_OF[own] or both_are_blocks):
                yield f"{path} imports {part}, which is not below it"


def uses_of_unexported_names(sources):
    for path, source in sources.items():
        for part, *steps in names_used_by(source):
            name = ".".join(steps)
            if part != part_of(path) and name and name not in exports_of(part, sources):
                yield f"{path} uses {name}, which {part} does not export"


def uses_of_other_parts_members(sources):
    owners = {}
    for path, source in sources.items():
        for name in private_members_defined_in(source):
            owners.setdefault(name, set()).add(part_of(path))
    for path, source in sources.items():
        for node in private_attributes_in(source):
            is_foreign = node.attr in owners and part_of(path) not in owners[node.attr]
            if is_foreign and not is_on_self(node):  # A subclass may use what it inherits.
                yield f"{path} uses the member {node.attr} of {min(owners[node.attr])}"


def nodes_run_on_import(node):
    """Yield the nodes below this one, except in functions and under ``if TYPE_CHECKING``."""
    if isinstance(node, ast.FunctionDef):
        return
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from nodes_run_on_import(child)


def imports_of_torch(sources):
    """The parts without torch may import each other, but no part that could bring torch in."""
    for path, source in sources.items():
        if part_of(path) not in WITHOUT_TORCH:
            continue
        for dotted_name, _ in imports_among(nodes_run_on_import(parse(source))):
            top, *steps = dotted_name.split(".")
            is_other_part = top == "fewshot" and steps and steps[0] not in WITHOUT_TORCH
            if top in ("torch", "torchvision") or is_other_part:
                yield f"{path} imports {dotted_name} at module level, which needs torch"


def import_cycles(sources):
    """Every import counts, also one in a function or under ``if TYPE_CHECKING``."""
    graph = {}
    for path, source in sources.items():
        graph[path] = []
        for dotted_name, _ in imports_among(all_nodes(source)):
            graph[path] += files_along(dotted_name, sources)[-1:]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield " is imported by ".join(error.args[1])


def long_files(sources):
    for path, source in sources.items():
        if source.count("\n") > 700:
            yield f"{path} has more than 700 lines"


VIOLATIONS = [
    (imports_against_the_layers, "plots.py", "from fewshot.training import train"),
    (imports_against_the_layers, "samplers.py", "from fewshot.heads import ridge"),
    (uses_of_unexported_names, "plots.py", "from fewshot.heads._ridge import ridge"),
    (uses_of_unexported_names, "plots.py", "import fewshot.heads._ridge"),
    (uses_of_unexported_names, "plots.py", "from fewshot.heads import _ridge"),
    (uses_of_unexported_names, "plots.py", "from fewshot.samplers import Episodes"),
    (uses_of_unexported_names, "plots.py", "from fewshot import losses; losses._group"),
    (uses_of_other_parts_members, "plots.py", "classifier._state"),
    (imports_of_torch, "_validation.py", "import torch"),
    (imports_of_torch, "_media/__init__.py", "try:\n    from torch import nn\nfinally: ..."),
    (imports_of_torch, "runtime.py", "from fewshot import _core"),
    (import_cycles, "training/_config.py", "from fewshot.training._loop import train"),
    (import_cycles, "training/_config.py", "if TYPE_CHECKING:\n    import fewshot.training._loop"),
    (import_cycles, "heads/_ridge.py", "def later():\n    from fewshot import losses"),
    (long_files, "plots.py", "\n" * 700),
]
RULES = list(dict.fromkeys(rule for rule, _, _ in VIOLATIONS))


@pytest.mark.parametrize("rule", RULES)
def test_the_source_keeps_the_rule(rule):
    assert list(rule(SOURCES)) == []


@pytest.mark.parametrize(("rule", "path", "code"), VIOLATIONS)
def test_the_rule_finds_a_planted_violation(rule, path, code):
    assert list(rule(EXAMPLE)) == []
    (violation,) = rule(EXAMPLE | {path: f"{EXAMPLE[path]}\n{code}"})
    assert path in violation
