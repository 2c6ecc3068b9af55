"""Loading a workflow: find it, bind its parameters, expand fragments, check its shape, build its steps."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from taktio._project import Node, Place, did_you_mean, quote, refusal

from .config import load_settings
from .fragments import Fragments, bind, substitute
from .lookup import MARKDOWN, YAML, Lookup, absolute, check_chain, check_report_name, first_file, is_path
from .mentions import near_misses
from .model import ABORT, COMPLETE, ProviderTarget, SharedRule, Workflow
from .prompts import placed_reports
from .resources import Resources
from .rules import known_step
from .settings import Settings
from .steps import StepBuilder
from .syntax import SUBWORKFLOW, WORKFLOW
from .targets import combine, read_target

_CALL_DEPTH = 5


def load(name_or_path: str | os.PathLike[str], *, settings: Settings | None = None) -> Workflow:
    """Reads a workflow and everything that it names. Runs nothing.

    A name is looked up in `.takt/`, `~/.takt/`, the bundled set, `lookup_dirs`, an installed takt and its
    repertoire. What is doubtful but can run is in the result's `warnings`.

    Args:
        name_or_path: A workflow's name, or its file from the project's folder.
        settings: By default, those of the current directory.

    Raises:
        WorkflowError: With the file, the line, the cause and a fix.
    """
    settings = settings or load_settings()
    return Loader(settings).root(find_workflow(name_or_path, settings))


def find_workflow(name_or_path: str | os.PathLike[str], settings: Settings) -> Path:
    ref, lookup = os.fspath(name_or_path), settings.lookup()
    if not isinstance(name_or_path, str) or is_path(ref, YAML):
        return absolute(ref, Path(settings.project_dir))
    if (path := lookup.find("workflows", ref, YAML)) is None:
        raise refusal(Place(ref), "there is no workflow of this name", lookup.advice("workflows", ref, YAML))
    if is_disabled(path, settings):
        fix = "See `enable_builtin_workflows` and `disabled_builtins` in config.yaml."
        raise refusal(Place(ref), "this bundled workflow is switched off", fix)
    return path


def is_disabled(path: Path, settings: Settings) -> bool:
    enabled = settings.enable_builtin_workflows and path.stem not in settings.disabled_builtins
    return settings.is_built_in(path) and not enabled


@dataclass(frozen=True)
class _Callers:
    """What a workflow takes from the ones above it."""

    files: tuple[Path, ...] = ()
    shared_rules: tuple[SharedRule, ...] = ()
    vars: dict[str, str] = field(default_factory=dict)
    target: ProviderTarget = field(default_factory=ProviderTarget)
    overrides: ProviderTarget = field(default_factory=ProviderTarget)


class Loader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lookup = settings.lookup()
        self.sources = self._lookup.sources

    def root(self, path: Path) -> Workflow:
        workflow = self._workflow(path, None, _Callers())
        settings = self._settings
        files = (str(file) for file in self.sources.files() if not settings.is_built_in(file))
        return replace(
            workflow,
            sources=tuple(file.removeprefix(f"{settings.project_dir}/") for file in files),
            warnings=(*self.sources.warnings, *near_misses(workflow, settings)),
        )

    def _workflow(self, path: Path, call: Node | None, callers: _Callers) -> Workflow:
        lookup = self._lookup.for_workflow(path)
        document = self._expanded(path, call, lookup)
        resources = Resources(document, lookup, self._settings)
        shared_rules = tuple(dict.fromkeys([*callers.shared_rules, *self._shared_rules(document, lookup)]))
        own_target = read_target(document["workflow_config"], lookup)
        target = combine(callers.target, own_target, callers.overrides)

        def load_callee(step: Node) -> Workflow:
            overrides = read_target(step["overrides"] or step, lookup)
            variables = callers.vars | {name: value.text() for name, value in step["vars"].mapping().items()}
            above = _Callers((*callers.files, path), shared_rules, variables, target, overrides)
            return self._workflow(_find_callee(step["call"], lookup, above.files), step, above)

        builder = StepBuilder(resources, target, load_callee)
        budget, start = document["max_steps"], document["initial_step"]
        return Workflow(
            name=document["name"].text(),
            file=str(path),
            description=document["description"].optional_text() or "",
            steps=tuple(builder.step(step) for step in document["steps"]),
            initial_step=known_step(start, builder.names) if start else builder.names[0],
            max_steps=None if budget.value == "infinite" else budget.integer(10),
            loop_monitors=tuple(builder.monitor(monitor) for monitor in document["loop_monitors"]),
            returns=document["subworkflow"]["returns"].texts(),
            shared_rules=shared_rules,
            vars=callers.vars,
            prepare=_prepare(resources),
            allow_rewrite=document["allow_rewrite"].texts(),
            keep_ignored=document["keep_ignored"].texts(),
            interactive_mode=document["interactive_mode"].optional_text() or "assistant",
        )

    def _expanded(self, path: Path, call: Node | None, lookup: Lookup) -> Node:
        document = self.sources.document(path)
        if not (fields := document.mapping()):
            raise document.error("the file is empty", "A workflow needs `name` and `steps`.")
        interface = self._interface(document, call)
        args = call["args"] if call else Node(None, interface.place)
        bindings = bind(interface["params"], args, owner=f"the workflow {quote(path.stem)}", key="args")
        for key in fields.keys() & {"steps", "loop_monitors", "facet_pools"}:
            fields[key] = substitute(fields[key], bindings, self.sources)
        if isinstance(document["steps"].value, list):
            is_own = self._in_project(path)
            fragments = Fragments(lookup, lambda file: not is_own or self._in_project(file))
            fields["steps"] = fields["steps"].holding([fragments.expand(step) for step in fields["steps"]])
        return self.sources.check(document.holding(fields), WORKFLOW)

    def _interface(self, document: Node, call: Node | None) -> Node:
        interface = self.sources.check(document["subworkflow"], SUBWORKFLOW)
        if not interface["callable"].flag():
            if call:
                fix = f"Add `subworkflow: {{callable: true}}` to {document.place.file}."
                raise call["call"].error(f"the workflow {call['call'].describe()} is not callable", fix)
            for key in ("visibility", "params", "returns"):
                if interface[key]:
                    raise interface[key].error(f"`{key}` is for a callable workflow", "Add `callable: true`.")
        for result in interface["returns"]:
            if result.text() in (COMPLETE, ABORT):
                raise result.error(
                    f"every workflow can end with {result.text()}", "Remove it from `returns`."
                )
        return interface

    def _in_project(self, file: Path) -> bool:
        """A file in no layer is one that the user named by its path."""
        return self._lookup.layer_of(file) in (None, self._lookup.layers[0])

    def _shared_rules(self, document: Node, lookup: Lookup) -> list[SharedRule]:
        rules = []
        for entry in document["all_steps"]["rules"]:
            name = entry["ref"] or entry
            path = lookup.require("workflows/rules", name, MARKDOWN, "rule")
            text = self.sources.charge_text(self.sources.text(path).strip(), name)
            for report in placed_reports(text):
                check_report_name(report, Place(str(path)))
            rules.append(SharedRule(text, bool(entry["position"])))
        return rules


def _find_callee(call: Node, lookup: Lookup, callers: tuple[Path, ...]) -> Path:
    ref = call.text()
    if is_path(ref, YAML):
        tried = [absolute(ref, file.parent) for file in (Path(call.place.file), callers[-1])]
        if (path := first_file(tried)) is None:
            fix = did_you_mean(tried[0].name, (file.name for file in callers[-1].parent.glob("*.y*ml")))
            raise call.error(f"there is no file {tried[0]}", fix or "Give a path from the calling file.")
    else:
        path = lookup.require("workflows", call, YAML, "workflow")
    check_chain([file.resolve() for file in (*callers, path)], _CALL_DEPTH, call.place, "calls")
    return path


def _prepare(resources: Resources) -> tuple[str, ...]:
    entries = resources.owner["workflow_config"]["runtime"]["prepare"]
    for entry in entries:
        if entry.text() not in ("node", "gradle"):
            resources.require_opt_in("workflow_runtime_prepare.custom_scripts", "a prepare script", entry)
    return entries.texts()
