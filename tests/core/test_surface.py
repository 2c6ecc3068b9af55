"""What a user meets before running anything: signatures, docstrings and imports."""

import inspect
import pydoc
import sys

import pytest

import taktio
from taktio import aio, effects, expr, observe, ops, testing
from tests.support import output_of

PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (taktio, aio, ops, expr, effects, testing, observe)
    for name in module.__all__
    if callable(value := getattr(module, name))
}
# Spelled without an underscore for our own layers' sake.
INTERNAL = {"taktio.Token", "taktio.testing.SimulatedBackend", "taktio.Handle.finish"}


def test_every_public_name_has_a_docstring():
    found = dict(PUBLIC)
    for name, value in PUBLIC.items():
        if inspect.isclass(value) and name not in INTERNAL:
            for member, function in vars(value).items():
                if member[0] != "_" and (inspect.isroutine(function) or isinstance(function, property)):
                    found[f"{name}.{member}"] = getattr(value, member)
    generated = {
        name for name, value in PUBLIC.items() if str(value.__doc__).startswith(f"{value.__name__}(")
    }
    missing = {name for name, value in found.items() if not inspect.getdoc(value)}
    assert (missing | generated) - INTERNAL == set()


@pytest.mark.parametrize(
    ("target", "signature"),
    [
        (ops.Nop, "()"),
        (ops.Read, "(fd, size, offset=None)"),
        (ops.Open, "(path, flags=0, mode=438)"),
        (ops.Ready, "(target, *, write=False)"),
        (ops.Now, "(*, monotonic=False)"),
        (taktio.timeout, "(seconds)"),
        (taktio.Completion, "(token, value=None, *, error=None, more=False)"),
        (taktio.Backend().poll, "(timeout)"),
    ],
)
def test_compiled_names_show_their_signatures(target, signature):
    found = inspect.signature(target)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    assert str(inspect.Signature(bare)) == signature


def test_help_gives_every_operations_arguments_and_description():
    for name in ops.__all__:
        if issubclass(kind := getattr(ops, name), taktio.Op):
            text = pydoc.plain(pydoc.render_doc(kind))
            assert inspect.getdoc(kind).splitlines()[0] in text
            parameters = inspect.signature(kind).parameters
            assert set(getattr(kind, "__match_args__", ())) <= set(parameters)
            assert all(parameter in text for parameter in parameters)


def test_a_first_exec_loads_only_what_it_needs():
    script = """
        import asyncio, sys
        before = set(sys.modules)
        from taktio import Exec, ops
        Exec(ops.Nop(), backend="selectors")
        print(*set(sys.modules) - before)
        assert all(ops.Nop for _ in range(200)) and set(ops.__all__) <= set(vars(ops))
        assert "__getattr__" not in vars(ops)
    """
    loaded = set(output_of(script).split())
    assert {name.partition(".")[0] for name in loaded} <= {
        "taktio",
        "cython_runtime",
        *sys.stdlib_module_names,
    } | {name for name in loaded if name.startswith("_cython")}
    assert not loaded & {"dataclasses", "random", "taktio.core.groups", "taktio.ops.process"}
