"""public_names.md pins the public surface, and says what the site's reference shows.

After adding to it on purpose: python -m tests.test_public_names
"""

import ast
import functools
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import taktio

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "tests" / "public_names.md"
MODULES = [
    "taktio",
    "taktio.aio",
    "taktio.ops",
    "taktio.expr",
    "taktio.effects",
    "taktio.testing",
    "taktio.http",
    "taktio.agents",
    "taktio.durable",
    "taktio.observe",
    "taktio.workflows",
    "taktio.loops",
    "taktio.temporal",
]
# What is spelled without an underscore for our own layers' sake, and not for users.
INTERNAL = {
    "Agent": {"max_turns"},
    "Expr": {"__init__"},
    "Handle": {"__init__", "finish", "parent", "path"},
    "Headers": {"block"},
    "BodyStream": {"__init__"},
    "EventStream": {"__init__"},
    "Process": {"__init__"},
    "Round": {"observed"},
    "SimulatedBackend": {"allowance", "wait", "finish", "transfer", "file_call", "offload", "release"},
    "Spend": {"add"},
    "Suspension": {"__init__"},
    "Tool": {"ordered"},
    "WorkflowError": {"__init__", "problem"},
}
# Classes that are mostly internal, and what of them is not.
ONLY = {
    "taktio.Token": {"op", "repeats"},
    "taktio.http.HttpxClient": {"__init__"},
    "taktio.http.Httpx2Client": {"__init__"},
    "taktio.http.HttpxTransport": {"__init__"},
    "taktio.http.Httpx2Transport": {"__init__"},
    "taktio.loops.Loop": {"name", "objective", "file"},
    "taktio.workflows.Workflow": {"name", "file", "description", "steps", "max_steps", "warnings"},
}
# Records that users build, and not only read.
BUILT = {
    *("Done", "Left", "More", "Right", "RunResult", "Modify", "Put", "Tell", "Response", "Timeout"),
    *("Message", "Prices", "Reply", "ToolCall", "ToolResult", "Usage", "Budget", "Retry", "Span"),
}
LENDERS = {"ChildCommand", "_Stream"}  # Private bases, whose members are public in their heirs.
HOOKS = {"perform", "undo", "ends_stream", "describe", "describe_result", "journal_kind"}


@functools.cache
def parsed(module):
    path = ROOT / "src" / module.replace(".", "/")
    is_package = path.is_dir()
    source = max(path.glob("__init__.py*")) if is_package else path.with_suffix(".py")  # A stub, if any.
    return ast.parse(source.read_text()), is_package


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
    text = re.sub(r"=[A-Z_]{2,}\b", "=...", ast.unparse(arguments)).replace(f"mode={0o666}", "mode=0o666")
    return re.sub(r"^(self|cls)(, /)?(, )?", "", text)


def attributes(node):
    own = [n for n in ast.walk(node) if isinstance(n, ast.Attribute)]
    return [
        *(n.target.id for n in node.body if isinstance(n, ast.AnnAssign)),
        *(target.id for n in node.body if isinstance(n, ast.Assign) for target in n.targets),
        *(n.attr for n in own if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"),
    ]


def constructor(node):
    if node.name in BUILT:
        fields = [n for n in node.body if isinstance(n, ast.AnnAssign)]
        listed = [n.target.id + (f"={ast.unparse(n.value)}" if n.value else "") for n in fields]
        is_by_keyword = "kw_only=True" in " ".join(map(ast.unparse, node.keywords + node.decorator_list))
        return f"({', '.join(['*'] * is_by_keyword + listed)})"
    while node is not None:
        for method in node.body:
            if getattr(method, "name", "") == "__init__":
                return f"({parameters(method)})"
        node = definition(node.module, ast.unparse(node.bases[0]).partition("[")[0]) if node.bases else None
    return ""


def class_entry(module, node):
    hidden = INTERNAL.get(node.name, set()) | (set() if node.name == "Op" else HOOKS)

    def is_public(member):
        return member not in hidden and member in ONLY.get(f"{module}.{node.name}", [member])

    parts = [definition(node.module, base.id) for base in node.bases if ast.unparse(base) in LENDERS] + [node]
    members = {name: name for part in parts for name in attributes(part)}
    for method in (n for part in parts for n in part.body if hasattr(n, "args")):
        is_property = any("property" in ast.unparse(each) for each in method.decorator_list)
        members[method.name] = method.name + ("" if is_property else f"({parameters(method)})")
    listed = [f"`.{text}`" for name, text in members.items() if name[0] != "_" and is_public(name)]
    kind = getattr(importlib.import_module(module), node.name)
    bases = " and ".join(f"`{base.__name__}`" for base in kind.__bases__)
    line = f"- `{node.name}{constructor(node) if is_public('__init__') else ''}`"
    line += f", a kind of {bases}" if issubclass(kind, BaseException) else ""
    return line + (f": {', '.join(listed)}" if listed else "")


def entry(module, name):
    node = definition(module, name)
    if isinstance(node, ast.ClassDef):
        return class_entry(module, node)
    return f"- `{name}`" if node is None else f"- `{name}({parameters(node)})`"


def reference():
    lines = [
        "# Public names",
        "",
        "Every public name, with its arguments and members; a class also has those of its public bases.",
        "Anything else may change.",
    ]
    for module in MODULES:
        lines += ["", f"## {module}", ""]
        lines += [entry(module, name) for name in importlib.import_module(module).__all__]
    return "\n".join(lines) + "\n"


def test_the_public_surface_is_the_documented_one():
    assert reference().splitlines() == PAGE.read_text().splitlines()


def test_every_public_name_exists():
    for module in map(importlib.import_module, MODULES):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_type_checkers_are_told_the_names_that_load_on_demand():
    imports = [node for node in parsed("taktio")[0].body if isinstance(node, ast.ImportFrom)]
    told = {alias.asname for node in imports for alias in node.names}
    assert told == {*taktio.__all__, *taktio._LAYERS}


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.slow
def test_any_public_module_can_be_the_first_imported(module):
    code = f"import {module}, asyncio; from taktio.ops import Nop\n"
    code += "async def main(): await Nop()\nasyncio.run(main())"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_any_public_name_can_be_the_first_used():
    code = """if True:
        import os, sys, taktio
        loaded = {name for name in sys.modules if name.startswith(("taktio.", "asyncio"))}
        assert loaded - {"taktio._compiled"} == {"taktio.core"}
        import asyncio
        for name in taktio.__all__:
            if not os.fork():
                getattr(taktio, name)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    subprocess.run([sys.executable, "-c", code], check=True)


if __name__ == "__main__":
    PAGE.write_text(reference())
