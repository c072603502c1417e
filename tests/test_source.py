"""The rules that keep the source readable, where no linter has one."""

import ast
import collections
import graphlib

from support import ROOT

TREES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        file.read_bytes()
    )
    for file in (ROOT / "ezpz").rglob("*.py")
}
# torch or Click documents these, and we only implement them.
OTHERS_METHODS = {"forward", "backward", "collect_usage_pieces", "parse_args", "resolve_command"}


def public(body, kind):
    return [node for node in body if isinstance(node, kind) and not node.name.startswith("_")]


CLASSES = collections.defaultdict(list)
for tree in TREES.values():
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            CLASSES[node.name].append(node)


def documented_methods(node):
    """Return the methods that a class, or a base of ours, documents."""
    names = {one.name for one in public(node.body, ast.FunctionDef) if ast.get_docstring(one)}
    for base in node.bases:
        for parent in CLASSES.get(ast.unparse(base).partition("[")[0].rpartition(".")[2], ()):
            if parent is not node:
                names |= documented_methods(parent)
    return names


def test_every_module_and_public_definition_has_a_docstring():
    missing = []
    for module, tree in TREES.items():
        if not ast.get_docstring(tree):
            missing.append(module)
        definitions = public(tree.body, ast.ClassDef | ast.FunctionDef)
        documented = {node.name for node in definitions if ast.get_docstring(node)}
        missing += [f"{module}.{node.name}" for node in definitions if node.name not in documented]
        for node in public(tree.body, ast.ClassDef):
            names = {method.name for method in public(node.body, ast.FunctionDef)}
            names -= documented_methods(node) | OTHERS_METHODS
            missing += [f"{module}.{node.name}.{name}" for name in sorted(names)]
    assert missing == []


def test_no_two_public_classes_share_a_name():
    assert [name for name, nodes in CLASSES.items() if len(nodes) > 1 and name[0] != "_"] == []


def imported_modules(node):
    """Yield our modules that are imported below a node, even in functions, but not for types."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom) and node.module in TREES:
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in TREES else node.module
    for child in ast.iter_child_nodes(node):
        yield from imported_modules(child)


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_modules(tree)) - {module} for module, tree in TREES.items()}
    assert "ezpz.common.errors" in graph["ezpz.store"]
    graphlib.TopologicalSorter(graph).prepare()
