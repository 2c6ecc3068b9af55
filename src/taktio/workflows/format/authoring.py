"""Listing, previewing and drawing workflows, and the files that `workflow init` and `eject` make."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from taktio._project import Place, WorkflowError, choose_from, read_document, read_text, refusal

from .facets import KINDS
from .loader import Loader, is_disabled
from .lookup import BUNDLED, MARKDOWN, YAML
from .model import ABORT, COMPLETE, AgentStep, CallStep, ParallelStep, Rule, Step, Workflow
from .prompts import Values, expand, placed_reports, templates, work_prompt
from .settings import Settings

_STATE_PLACEHOLDER = re.compile(rb"\{((?:structured|context|effect):[^{}\"]+)\}")


class WorkflowListing(Struct, frozen=True):
    name: str
    file: str
    description: str


def list_workflows(settings: Settings) -> list[WorkflowListing]:
    """The workflows that a user can pick by name. A broken one is listed, with its cause as description."""
    listings = []
    for name, path in sorted(settings.lookup().files("workflows", YAML).items()):
        try:
            document = read_document(path)
            if not (document["subworkflow"]["visibility"] or is_disabled(path, settings)):
                listings.append(
                    WorkflowListing(name, str(path), (document["description"].optional_text() or "").strip())
                )
        except WorkflowError as error:
            listings.append(WorkflowListing(name, str(path), f"(broken: {error.problem.cause})"))
    return listings


def list_facets(settings: Settings, kind: str) -> list[WorkflowListing]:
    """The facets that a workflow can name, each described by its first line."""
    listings = []
    for name, path in sorted(settings.lookup().files(f"facets/{KINDS[kind][0]}", MARKDOWN).items()):
        try:
            description = read_text(path).strip().partition("\n")[0].lstrip("# ")
        except WorkflowError as error:
            description = f"(broken: {error.problem.cause})"
        listings.append(WorkflowListing(name, str(path), description))
    return listings


def init_files(
    name: str, settings: Settings, *, description: str = "", user: bool = False
) -> dict[Path, str]:
    """A commented starter workflow, by the path where it belongs: in the project, or the user's folder."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.endswith(YAML):
        raise refusal(Place(name), "this cannot be a workflow's name", "Use letters, digits, - and _.")
    heading = {"name": name, "description": description or "Make a change, then review it."}
    lines = "".join(f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in heading.items())
    return {
        _layer(settings, user) / "workflows" / f"{name}.yaml": lines + read_text(BUNDLED / "starter.yaml")
    }


def eject_files(
    name: str, settings: Settings, *, kind: str = "workflow", user: bool = False
) -> dict[Path, str]:
    """Copies of a bundled workflow with its callees and fragments, or of one facet, by where they belong."""
    if kind != "workflow" and kind not in KINDS:
        raise refusal(Place(kind), "this cannot be ejected", choose_from(kind, ["workflow", *KINDS]))
    folder, suffixes = ("workflows", YAML) if kind == "workflow" else (f"facets/{KINDS[kind][0]}", MARKDOWN)
    built_in = replace(
        settings, project_dir=str(BUNDLED), user_dir=str(BUNDLED), lookup_dirs=(), package_dirs=()
    )
    bundled = built_in.lookup()
    if (path := bundled.find(folder, name, suffixes)) is None:
        raise refusal(
            Place(name),
            f"no bundled {kind} has this name",
            choose_from(name, bundled.files(folder, suffixes)),
        )
    files = [path]
    if kind == "workflow":
        loader = Loader(built_in)
        loader.root(path)
        files = [file for file in loader.sources.documents if file.parent.name in ("workflows", "steps")]
    return {
        _layer(settings, user) / file.relative_to(bundled.layer_of(file) or BUNDLED): read_text(file)
        for file in files
    }


def write_new(files: Mapping[Path, str]) -> list[Path]:
    """Writes the files that do not exist yet, and says which. One that exists is left as it is."""
    written = []
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            continue
        written.append(path)
    return written


def _layer(settings: Settings, user: bool) -> Path:
    return Path(settings.user_dir) if user else Path(settings.project_dir, ".takt")


def preview(root: Workflow, task: str) -> Iterator[tuple[str, str]]:
    """The title and text of all that each step would send. What only a run can give is shown in <>."""
    encoded = _STATE_PLACEHOLDER.sub(rb"<\1>", msgspec.json.encode(root))
    for workflow in msgspec.json.decode(encoded, type=Workflow).tree():
        for step in (step for step in workflow.members() if isinstance(step, AgentStep)):
            values = Values(
                task=task,
                previous_response="<the previous reply>",
                max_steps=root.max_steps,
                report_dir="<the report folder>",
                reports={name: f"<the report {name}>" for name in placed_reports(templates(workflow, step))},
                review_scope="<the changed files>",
            )
            parts = {
                "system prompt": step.persona.text if step.persona else "",
                "work": work_prompt(workflow, step, values, directory=os.getcwd()),
                **{f"report {r.name}": expand(f"{r.order or ''}\n{r.format}", values) for r in step.reports},
                "outcomes": "\n".join(f"- {rule.condition.text}" for rule in step.rules),
            }
            for title, text in parts.items():
                if text.strip():
                    yield f"{workflow.name} / {step.name}: {title}", text.strip()


def mermaid(workflow: Workflow) -> str:
    """Sub-steps and called workflows are drawn as boxes around their steps."""
    return "flowchart TD\n" + "".join(f"  {line}\n" for line in _chart(workflow, "w"))


def _text(text: str) -> str:
    """Names and labels never become ids, and lose every character that Mermaid or HTML could read."""
    return (
        '"' + re.sub(r"[^\w .,'()/?!=+-]", lambda found: f"#{ord(found[0])};", " ".join(text.split())) + '"'
    )


def _chart(workflow: Workflow, prefix: str) -> Iterator[str]:
    ids = {step.name: f"{prefix}_{number}" for number, step in enumerate(workflow.steps)}
    rules = [rule for step in workflow.members() for rule in step.rules]
    reached = {rule.returns or rule.next for rule in rules}
    ends = {
        end: f"{prefix}_e{n}" for n, end in enumerate((COMPLETE, ABORT, *workflow.returns)) if end in reached
    }

    def edges(source: str, rules: tuple[Rule, ...]) -> Iterator[str]:
        for rule in rules:
            if rule.requires_user_input:
                yield f"{source} -.->|{_text(rule.condition.text + ' (asks a person)')}| {source}"
            elif end := rule.returns or rule.next:
                target = ids[end] if rule.next in ids else ends[end]
                yield f"{source} -->|{_text(rule.condition.text)}| {target}"

    yield f"{prefix}_start((start)) --> {ids[workflow.initial_step]}"
    for step in workflow.steps:
        yield from _node(step, ids[step.name])
    yield from (f"{node}([{_text(end)}])" for end, node in ends.items())
    for step in workflow.steps:
        yield from edges(ids[step.name], step.rules)
    for number, monitor in enumerate(workflow.loop_monitors):
        judge = f"{prefix}_j{number}"
        yield f"{judge}{{{_text('loop judge')}}}"
        yield f"{ids[monitor.cycle[-1]]} -.->|{_text(f'after {monitor.threshold} rounds')}| {judge}"
        yield from edges(judge, monitor.judge.rules)


def _node(step: Step, node: str) -> Iterator[str]:
    if isinstance(step, CallStep):
        title, inside = f"{step.name} (calls {step.workflow.name})", list(_chart(step.workflow, node))
    elif isinstance(step, ParallelStep):
        title = f"{step.name} ({'selected, ' if step.selection else ''}in parallel)"
        inside = [line for n, sub in enumerate(step.steps) for line in _node(sub, f"{node}_{n}")]
    else:
        yield f"{node}[{_text(step.name)}]"
        return
    yield f"subgraph {node} [{_text(title)}]"
    yield from (f"  {line}" for line in inside)
    yield "end"
