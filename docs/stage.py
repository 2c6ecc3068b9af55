"""Gathers the site's pages in build/docs, for `make docs`.

Besides the pages in this folder, those are the README, the changelog, each file of the repository that a
page links to, and the reference. Pages link to one another as files, so that they also read well in a
clone, and those links are rewritten here.
"""

import posixpath
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
STAGE = ROOT / "build" / "docs"
PUBLIC_NAMES = ROOT / "tests" / "public_names.md"
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".json": "json", ".sh": "sh"}
CODE_OR_LINK = re.compile(r"^```.*?^```|(?<=\]\()(?![a-z]+:)([^)#\s]+)", re.M | re.S)


def write(page, text):
    (STAGE / page).parent.mkdir(parents=True, exist_ok=True)
    (STAGE / page).write_text(text)


def listing(file):
    language = LANGUAGES.get(file.suffix, "text")
    return f'\n````{language} title="{file.relative_to(ROOT)}"\n{file.read_text()}````\n'


def place(path):
    """Give the place on the site of a file or folder of the repository, making a page for it if need be."""
    if path in TOP_PAGES or path.startswith("docs/"):
        return TOP_PAGES.get(path, path.removeprefix("docs/"))
    page = f"files/{path}.md"
    listings = [
        listing(file)
        for file in sorted([ROOT / path, *(ROOT / path).rglob("*")])
        if file.is_file() and "__pycache__" not in file.parts
    ]
    if listings:  # Otherwise the link is broken, which the site's builder reports.
        write(page, f"---\nsearch:\n  exclude: true\n---\n# {path}\n{''.join(listings)}")
    return page


def reference(module):
    """A mkdocstrings directive for each public name of a module, which shows its public members alone."""
    sections = dict(re.findall(r"^## (\S+)\n\n((?:- .*\n)+)", PUBLIC_NAMES.read_text(), re.M))
    for name, rest in re.findall(r"^- `(\w+)(.*)", sections[module], re.M):
        if f"{module}.{name}" not in sections:
            members = re.findall(r"`\.(\w+)", rest) or "false"
            yield f"::: {module}.{name}\n    options:\n      members: {members}\n"
            yield f"      inherited_members: {members}\n"
            yield f"      merge_init_into_class: {rest.startswith('(')}\n\n"


def stage(path):
    page = place(path)

    def relink(match):
        if match[1] is None:
            return match[0]
        target = place(posixpath.normpath(posixpath.join(posixpath.dirname(path), match[1])))
        return posixpath.relpath(target, posixpath.dirname(page) or ".")

    text = CODE_OR_LINK.sub(relink, (ROOT / path).read_text())
    write(page, re.sub(r"<!-- reference: (\S+) -->", lambda match: "".join(reference(match[1])), text))


if __name__ == "__main__":
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGE, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    for source in [*TOP_PAGES, *(page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md"))]:
        stage(source)
