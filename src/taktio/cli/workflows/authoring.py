"""`taktio workflow`, `taktio eject` and `taktio prompt`."""

import json
import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.terminal import complain, print_json, print_table, say
from taktio.workflows import WorkflowError
from taktio.workflows import format as fmt
from taktio.workflows.format import BUNDLED, YAML
from taktio.workflows.plan import check_agents


def workflow_init(arguments: Namespace) -> None:
    files = fmt.init_files(
        arguments.name, fmt.load_settings(), description=arguments.description, user=arguments.user
    )
    if not fmt.write_new(files):
        raise CommandError(f"{next(iter(files))} exists already; choose another name")
    say(f"Wrote {_near(next(iter(files)))}")
    say(f'Run it with: taktio -w {shlex.quote(arguments.name)} -t "what to do"')


def workflow_doctor(arguments: Namespace) -> int:
    settings = fmt.load_settings(provider=arguments.provider, model=arguments.model)
    own = sorted(path for suffix in YAML for path in Path(".takt/workflows").glob(f"*{suffix}"))
    if not (names := arguments.workflows or [str(path) for path in own]):
        raise CommandError("there is no workflow in .takt/workflows; name one, or try `taktio workflow init`")
    findings = [_diagnose(name, settings) for name in names]
    if arguments.json:
        print_json({"workflows": findings})
    for each in () if arguments.json else findings:
        for warning in each["warnings"]:
            say(f"warning: {warning}")
        say(f"error: {each['error']}" if each["error"] else f"{each['name']} can run")
    return exits.FAILED if any(each["error"] for each in findings) else exits.OK


def _diagnose(name: str, settings: fmt.Settings) -> dict[str, Any]:
    found: dict[str, Any] = {"name": name, "error": None, "warnings": []}
    try:
        found["warnings"] = fmt.doubts(workflow := fmt.load(name, settings=settings))
        check_agents(workflow, settings, here=True)
    except WorkflowError as error:
        found["error"] = error.problem
    return found


def _load(name: str) -> fmt.Workflow:
    workflow = fmt.load(name)
    for warning in workflow.warnings:
        complain(f"warning: {warning}")
    return workflow


def workflow_graph(arguments: Namespace) -> None:
    say(fmt.mermaid(_load(arguments.workflow)).rstrip("\n"))


def workflow_list(arguments: Namespace) -> None:
    listings = fmt.list_workflows(fmt.load_settings())
    if arguments.json:
        print_json({"workflows": listings})
    else:
        print_table(("name", "description"), ((each.name, each.description) for each in listings))


def catalog(arguments: Namespace) -> None:
    settings = fmt.load_settings()
    kinds = {folder: kind for kind, (folder, _) in fmt.KINDS.items() if arguments.kind in (None, folder)}
    found = {folder: fmt.list_facets(settings, kind) for folder, kind in kinds.items()}
    if arguments.json:
        return print_json(found)
    tops = {str(BUNDLED): "bundled", str(settings.takt_dir): "takt", settings.user_dir: "user"}
    tops |= {f"{settings.project_dir}/.takt": "project"} | {
        each: Path(each).name for each in settings.package_dirs
    }

    def source(file: str) -> str:
        return next((tops[top] for top in reversed(tops) if file.startswith(f"{top}/")), "lookup_dirs")

    rows = (
        (folder, each.name, source(each.file), each.description) for folder in found for each in found[folder]
    )
    print_table(("kind", "name", "from", "description"), rows)


def workflow_schema(arguments: Namespace) -> None:
    print(json.dumps(fmt.json_schema(), indent=2))


def eject(arguments: Namespace) -> None:
    if not 1 <= len(arguments.names) <= 2:
        names = sorted(path.stem for path in (BUNDLED / "workflows").iterdir())
        say(f"taktio eject WORKFLOW, for one of: {', '.join(names)}")
        say("taktio eject persona coder, for one facet")
        if arguments.names:
            raise CommandError("eject takes one workflow, or one kind and one facet")
        return
    *kind, name = arguments.names
    kind_name = kind[0].replace("output-contract", "report_format") if kind else "workflow"
    files = fmt.eject_files(name, fmt.load_settings(), kind=kind_name, user=arguments.user)
    written = fmt.write_new(files)
    for path in files:
        say(f"Wrote {_near(path)}" if path in written else f"Kept {_near(path)}, which exists already")


def _near(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def prompt(arguments: Namespace) -> None:
    workflow = _load(arguments.name or arguments.workflow or "default")
    for title, text in fmt.preview(workflow, arguments.task):
        say(f"======== {title}\n{text}\n")
