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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

COMPILE = os.environ.get("TAKTIO_COMPILE", "")
SOURCE = Path("src")
LINUX_ONLY = {"native", "glibc_spawn", "eventloop"}  # Modules, and packages of them.
LIBRARY = Extension("taktio._compiled", ["src/taktio/_compiled.c"])  # Every hot module is linked into it.
# A program, not a module. Under a module's name it is built, installed and cleaned with them.
LAUNCHER = Extension("taktio._guard.launcher", ["src/taktio/_guard/launcher.c"])
EXTENSIONS = [LIBRARY, LAUNCHER] if sys.platform == "linux" else [LIBRARY]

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
# These spend their time in the interpreter or the kernel, and -Og builds them in a third of the time.
LIGHTLY_OPTIMISED = re.compile(
    r"core\.backend|calls|selectors|\.ring|watcher|glibc_spawn|durable|hosted|stepper"
)


def hot_modules() -> dict[str, Path]:
    """The source of each, by its name."""
    stems = {path.with_suffix("") for pattern in ("*.pxd", "*.pyx") for path in SOURCE.rglob(pattern)}
    modules = {}
    for stem in sorted(stems - {SOURCE / "taktio/core/inline"}):
        source = next((s for s in (stem.with_suffix(".pyx"), stem.with_suffix(".py")) if s.exists()), None)
        if source is not None and (LINUX_ONLY.isdisjoint(stem.parts) or sys.platform == "linux"):
            modules[".".join(stem.relative_to(SOURCE).parts)] = source
    return modules


def init_function(name: str) -> str:
    """Python would name it after the last part alone, which two modules may share."""
    return f"PyInit_{name.replace('.', '_')}"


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
    """All or nothing: a failure leaves no compiled file."""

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
        modules = hot_modules()
        sources = [Extension(name, [str(path.relative_to(SOURCE))]) for name, path in modules.items()]
        # A worker that is not forked would run this script again.
        workers = os.cpu_count() if multiprocessing.get_start_method() == "fork" else 0
        with contextlib.chdir(folder):  # Tracebacks then name files that Python can find and quote.
            translated = cythonize(sources, compiler_directives=DIRECTIVES, nthreads=workers, quiet=True)
        files = {each.name: folder / each.sources[0] for each in translated}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(self.compile_module, files, files.values()))
        (library,) = [each for each in self.extensions if each.name == LIBRARY.name]
        listed = " ".join(f"MODULE({name}, {init_function(name)})" for name in modules)
        library.define_macros = [("MODULES", listed)]
        library.extra_objects = library.depends = objects
        super().build_extensions()

    def compile_module(self, name: str, file: Path) -> str:
        """Gives its object file, which is kept if it is up to date."""
        package, _, last = name.rpartition(".")
        headers = SOURCE.joinpath(*package.split("."))
        (built,) = self.compiler.object_filenames([str(file)], output_dir=self.build_temp)
        if self.force or newer_group([file, __file__, *headers.glob("*.h")], built):
            self.compiler.compile(
                [str(file)],
                output_dir=self.build_temp,
                macros=[*MACROS, (f"PyInit_{last}", init_function(name))],
                include_dirs=[str(headers)],
                extra_postargs=["-Og" if LIGHTLY_OPTIMISED.search(name) else "-O2", *COMPILER_FLAGS],
            )
        return built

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
    ext_modules=[] if COMPILE == "never" else EXTENSIONS,
    cmdclass={"build_ext": BuildHotModules},
)
