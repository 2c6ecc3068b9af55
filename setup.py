"""Compiles the hot modules. Where that fails, taktio installs as plain Python on the liburing ring.

A module is hot if a .pxd file stands beside it. TAKTIO_COMPILE=always makes a failure an error, and
TAKTIO_COMPILE=never skips the attempt.
"""

import ast
import contextlib
import multiprocessing
import os
import platform
import re
import sys
import tempfile
import tomllib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

COMPILE = os.environ.get("TAKTIO_COMPILE", "")
SOURCE = Path("src")
LINUX_ONLY = {"native", "glibc_spawn", "eventloop"}  # Modules, and packages of them.
# A program, not a module. Under a module's name it is built, installed and cleaned with them.
LAUNCHER = Extension("taktio._guard.launcher", ["src/taktio/_guard/launcher.c"])

# An extension type cannot have a subscripted base, and needs none: `class Read(Primitive[bytes])`.
GENERIC_BASE = re.compile(r"^(class \w+)\((?:Generic\[.*\]|(\w+)\[.*\])\):$", re.MULTILINE)
# What Cython must not see: a decorator that it refuses, and imports that a .pxd file replaces.
PYTHON_ONLY = re.compile(r"^(@final|from taktio.core.inline import .*)$", re.MULTILINE)
# `typing.cast` checks nothing, and nor does Cython's, where an assignment would.
TYPING_CAST = re.compile(r"^(from typing import .*), cast\b(.*)$", re.MULTILINE)

DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,
    "auto_pickle": False,
    "binding": False,
    "boundscheck": False,
    "embedsignature": True,
    "embedsignature.format": "clinic",
    "optimize.unpack_method_calls": False,  # Off the hot paths, it would only slow the build.
    "wraparound": False,
}
# Compressed strings would be unpacked at each import, and vectorcall constructors only serve a class
# whose bases are in its own module.
MACROS = [("CYTHON_COMPRESS_STRINGS", "0"), ("CYTHON_VECTORCALL_TPNEW", "0")]
COMPILER_FLAGS = ["-g0", "-fno-plt", "-Wno-unused-function"]
# These spend their time in the interpreter or the kernel, and -O1 builds them in half the time.
LIGHTLY_OPTIMISED = re.compile(r"core\.backend|timers|calls|selectors|\.ring|watcher|glibc_spawn")
# Two mappings a module in place of four, which a first `Exec` pays for fifteen times.
LINKER_FLAGS = ["-Wl,-z,noseparate-code"] if sys.platform == "linux" else []


def hot_modules() -> list[Extension]:
    stems = {path.with_suffix("") for pattern in ("*.pxd", "*.pyx") for path in SOURCE.rglob(pattern)}
    modules = []
    for stem in sorted(stems - {SOURCE / "taktio/core/inline"}):
        source = next((s for s in (stem.with_suffix(".pyx"), stem.with_suffix(".py")) if s.exists()), None)
        if source is not None and (LINUX_ONLY.isdisjoint(stem.parts) or sys.platform == "linux"):
            name = ".".join(stem.relative_to(SOURCE).parts)
            modules.append(
                Extension(
                    name,
                    [],
                    include_dirs=[str(stem.parent)],
                    define_macros=MACROS,
                    extra_compile_args=["-O1" if LIGHTLY_OPTIMISED.search(name) else "-O2", *COMPILER_FLAGS],
                    extra_link_args=LINKER_FLAGS,
                )
            )
            modules[-1].origin = source
    return [*modules, LAUNCHER] if sys.platform == "linux" else modules


def with_signatures(text: str, declarations: str) -> str:
    """Start each class's docstring with its signature, which is where `inspect` finds an extension type's."""
    lines, compiled = text.split("\n"), re.findall(r"^cdef class (\w+)", declarations, re.MULTILINE)
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef) and node.name in compiled and ast.get_docstring(node):
            inits = [each.args for each in node.body if getattr(each, "name", "") == "__init__"]
            arguments = inits[-1] if inits else ast.parse("lambda self: None", mode="eval").body.args
            for argument in ast.walk(arguments):
                argument.annotation = None
            listed = ast.unparse(arguments).partition(", ")[2]
            first = node.body[0].lineno - 1
            lines[first] = lines[first].replace('"""', f'"""{node.name}({listed})\\n--\\n\\n', 1)
    return "\n".join(lines)


def stage(folder: Path) -> None:
    """Copy the sources for Cython, line for line, touching only those that changed."""
    for path in SOURCE.rglob("*"):
        if path.suffix in (".py", ".pxd", ".pyx"):
            text = path.read_text(encoding="utf-8")
            if path.suffix == ".py":
                if path.with_suffix(".pxd").exists():
                    text = with_signatures(text, path.with_suffix(".pxd").read_text(encoding="utf-8"))
                text = GENERIC_BASE.sub(lambda m: f"{m[1]}({m[2]}):" if m[2] else f"{m[1]}:", text)
                text = TYPING_CAST.sub(r"\1\2; from cython import cast", PYTHON_ONLY.sub("", text))
            copy = folder / path.relative_to(SOURCE)
            if not copy.exists() or copy.read_text(encoding="utf-8") != text:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(text, encoding="utf-8")


class BuildHotModules(build_ext):
    """All or nothing: the compiled modules share their classes' layouts."""

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            if COMPILE == "always":
                raise
            print(f"taktio: installing without compiled modules: {error}", file=sys.stderr)
            for built in Path(self.build_lib).rglob("*.so"):
                built.unlink()
            self.extensions = self.distribution.ext_modules = []

    def build_extensions(self) -> None:
        from Cython.Build import cythonize

        with tempfile.TemporaryDirectory() as scratch:  # Fail before the slow part, if there is no compiler.
            Path(scratch, "probe.c").write_text("#include <Python.h>\n")
            self.compiler.compile([str(Path(scratch, "probe.c"))], output_dir=scratch)
        folder = Path(self.build_temp, "staged")
        stage(folder)
        modules = [each for each in self.extensions if each.name != LAUNCHER.name]
        sources = [Extension(each.name, [str(each.origin.relative_to(SOURCE))]) for each in modules]
        # A worker that is not forked would run this script again.
        workers = os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0
        with contextlib.chdir(folder):  # Tracebacks then name files that Python can find and quote.
            translated = cythonize(sources, compiler_directives=DIRECTIVES, nthreads=workers, quiet=True)
        files = {each.name: str(folder / each.sources[0]) for each in translated}
        for module in modules:
            module.sources = [files[module.name]]
        self.parallel = os.cpu_count()
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        if ext.name != LAUNCHER.name:
            return super().build_extension(ext)
        program = Path(self.get_ext_fullpath(ext.name))
        program.parent.mkdir(parents=True, exist_ok=True)
        self.spawn([*self.compiler.linker_exe, "-O2", *ext.sources, "-o", str(program)])


def dependencies() -> list[str]:
    needed = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["dependency-groups"]["runtime"]
    # liburing has a wheel for x86-64 with glibc alone, and no marker can tell glibc from musl.
    if sys.platform != "linux" or platform.libc_ver()[0] == "glibc":
        needed.append("liburing==2026.3.30; sys_platform == 'linux' and platform_machine == 'x86_64'")
    return needed


setup(
    install_requires=dependencies(),
    ext_modules=[] if COMPILE == "never" else hot_modules(),
    cmdclass={"build_ext": BuildHotModules},
)
