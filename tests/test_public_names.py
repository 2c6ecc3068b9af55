"""docs/api.md pins the public surface. After adding to it on purpose: python -m tests.test_public_names"""

import ast
import functools
import importlib.util
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "api.md"
MODULES = {
    "taktio": "programs",
    "taktio.aio": "programs",
    "taktio.ops": "programs",
    "taktio.expr": "effects",
    "taktio.effects": "effects",
    "taktio.testing": "embedding",
    "taktio.http": "http",
    "taktio.agents": "agents",
    "taktio.durable": "durable",
    "taktio.observe": "observability",
    "taktio.workflows": "workflows",
    "taktio.loops": "loops",
    "taktio.temporal": "temporal",
}
# Spelled without an underscore for our own layers' sake, and not for users.
INTERNAL = {
    "SimulatedBackend": {"wait", "finish", "transfer", "file_call", "offload", "release"},
    "Token": None,
    "Expr": {"__init__"},
    "Handle": {"__init__", "finish"},
    "Process": {"__init__"},
    "Suspension": {"__init__"},
}
HOOKS = {"perform", "undo", "ends_stream", "describe", "describe_result"}


@functools.cache
def parsed(module):
    path = ROOT / "src" / module.replace(".", "/")
    is_package = path.is_dir()
    return ast.parse(
        (path / "__init__.py" if is_package else path.with_suffix(".py")).read_text()
    ), is_package


def definition(module, name):
    """Read from the source, which is the same whether or not it was compiled."""
    tree, is_package = parsed(module)
    for node in reversed(tree.body):
        if getattr(node, "name", None) == name:
            node.module = module
            return node
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            package = module if is_package else module.rpartition(".")[0]
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            if origin != module and origin.startswith("taktio"):
                return definition(origin, name)
    return None


def parameters(function):
    arguments = function.args
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return (
        ast.unparse(arguments).removeprefix("self").removeprefix("cls").removeprefix(", ").removeprefix("/, ")
    )


def members(name, node):
    hidden = INTERNAL.get(name, set())
    if hidden is None:
        return "", []
    hidden = hidden | (set() if name == "Op" else HOOKS)
    methods = {n.name: n for n in node.body if hasattr(n, "args") and n.name not in hidden}
    fields = [n.target.id for n in node.body if isinstance(n, ast.AnnAssign)]
    ancestor = node
    while "__init__" not in methods and "__init__" not in hidden and getattr(ancestor, "bases", None):
        ancestor = definition(ancestor.module, ast.unparse(ancestor.bases[0]).partition("[")[0])
        methods |= {n.name: n for n in getattr(ancestor, "body", ()) if getattr(n, "name", "") == "__init__"}
    listed = fields + [
        method
        if any("property" in ast.unparse(d) for d in n.decorator_list)
        else f"{method}({parameters(n)})"
        for method, n in methods.items()
    ]
    call = f"({parameters(methods['__init__'])})" if "__init__" in methods else ""
    return call, [member for member in listed if not member.startswith("_")]


def entry(module, name):
    node = definition(module, name)
    if node is None:
        return f"- `{name}`"
    call, listed = members(name, node) if isinstance(node, ast.ClassDef) else (f"({parameters(node)})", [])
    return f"- `{name}{call}`" + (": " if listed else "") + ", ".join(f"`.{member}`" for member in listed)


def reference():
    lines = [
        "# API",
        "",
        "Every public name, with its arguments and members. Each heading leads to what they mean.",
    ]
    for module, page in MODULES.items():
        lines += ["", f"## [{module}]({page}.md)", ""]
        lines += [entry(module, name) for name in importlib.import_module(module).__all__]
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_the_documented_one():
    assert reference().splitlines() == PAGE.read_text().splitlines()


def test_every_public_name_exists():
    for module in map(importlib.import_module, MODULES):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


if __name__ == "__main__":
    PAGE.write_text(reference())
