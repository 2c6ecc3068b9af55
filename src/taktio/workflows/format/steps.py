"""Building the steps of one workflow, from nodes whose shape has been checked."""

from collections.abc import Callable
from typing import Any, Literal, cast

from msgspec.structs import replace

from taktio._project import Node
from taktio.agents import Permission

from .fragments import sub_steps
from .lookup import check_report_name
from .model import (
    ABORT,
    COMPLETE,
    AgentStep,
    CallStep,
    CompletionRetry,
    DynamicFacets,
    Gate,
    LoopMonitor,
    OutputContract,
    ParallelStep,
    ProviderTarget,
    Selection,
    Selector,
    Step,
    SystemStep,
    Team,
    Workflow,
)
from .resources import Resources, check_unique, read_effects, read_inputs
from .rules import check_aggregates, check_call_rules, known_step, read_rules
from .settings import choose_agent
from .targets import combine, read_gates, read_presets, read_target, read_tools

_JUDGE_INSTRUCTION = (
    "The steps {} have now gone round {{cycle_count}} times. Read the reports and the latest reply, and say "
    "whether each round is getting closer to done or the same problems keep coming back."
)
_RETRY_INSTRUCTION = "Part of the work is still missing. Go through the instruction again and finish it."
_AGENT_ONLY = (
    *("persona", "instruction", "policy", "knowledge", "output_contracts", "structured_output"),
    *("session", "session_key", "dynamic_facets", "completion_retry", "review_completion", "promotion"),
    *("mcp", "mcp_servers"),
)
_RIGHTS = ("edit", "required_permission_mode", "allow_git_commit", "capabilities")


def _is_system(step: Node) -> bool:
    return "system" in (step["kind"].value, step["mode"].value)


class StepBuilder:
    def __init__(
        self, resources: Resources, target: ProviderTarget, load_callee: Callable[[Node], Workflow]
    ) -> None:
        self._resources = resources
        self._document = document = resources.owner
        self._warn = resources.lookup.sources.warn
        self._workflow_target = target
        self._load_callee = load_callee
        self.names = check_unique((step["name"] for step in document["steps"]), "step name")

    def step(self, node: Node) -> Step:
        if node["name"].text() in (COMPLETE, ABORT):
            raise node["name"].error(
                f"{node['name'].describe()} ends a workflow", "Give the step another name."
            )
        if _is_system(node):
            return self._system(node)
        self._refuse(node, ("system_inputs", "effects"), "this step", "Add `kind: system`.")
        forms = [key for key in ("call", "parallel", "team_leader") if node[key]]
        if len(forms) > 1:
            raise node[forms[1]].error(f"a step cannot have both `{forms[0]}` and `{forms[1]}`", "Keep one.")
        return self._parallel(node) if node["parallel"] else self._single(node, None)

    def monitor(self, node: Node) -> LoopMonitor:
        cycle, ignored = (
            tuple(known_step(n, self.names) for n in node[key]) for key in ("cycle", "ignore_steps")
        )
        if set(cycle) & set(ignored):
            cause = "a step of the cycle is also in `ignore_steps`, so the monitor could never fire"
            raise node["ignore_steps"].error(cause, "Remove it from one of the two.")
        judge = self._agent(node["judge"].having(name="_loop_judge_" + "_".join(cycle)), None)
        if not node["judge"]["instruction"]:
            judge = replace(judge, instruction=_JUDGE_INSTRUCTION.format(", ".join(cycle)))
        judge = replace(judge, session="refresh", edit=False, gates=(), role="loop-judge")
        return LoopMonitor(cycle, judge, node["threshold"].integer(3), ignored)

    def _common(self, node: Node, parent: Node | None, configured: tuple[Gate, ...] = ()) -> dict[str, Any]:
        self._resources.lookup.sources.charge(1, "steps", node)
        if node["kind"] and node["mode"]:
            raise node["mode"].error("a step cannot have both `kind` and `mode`", "Remove `mode`.")
        for gate in node["quality_gates"]:
            if gate["command"]:
                self._resources.require_opt_in(
                    "workflow_command_gates.custom_scripts", "a command gate", gate
                )
        returns = self._document["subworkflow"]["returns"].texts()
        return {
            "name": node["name"].text(),
            "place": node.place,
            "description": node["description"].optional_text() or "",
            "rules": read_rules(node, None if parent else self.names, returns, self._warn),
            "gates": tuple(dict.fromkeys(configured + read_gates(node["quality_gates"]))),
            "requires_user_input": node["requires_user_input"].flag(),
            "delay_before_ms": node["delay_before_ms"].integer(),
        }

    def _refuse(self, node: Node, keys: tuple[str, ...], kind: str, fix: str) -> None:
        for key in filter(node.__getitem__, keys):
            raise node[key].error(f"{kind} cannot have `{key}`", fix)

    def _system(self, node: Node) -> SystemStep:
        forms = ("call", "parallel", "team_leader", "quality_gates", "edit", "provider", "model")
        self._refuse(node, (*_AGENT_ONLY, *forms), "a system step", "Move it to a step of its own.")
        inputs, effects = read_inputs(node["system_inputs"]), read_effects(node["effects"])
        step = SystemStep(**self._common(node, None), inputs=inputs, effects=effects)
        resolves = any(effect["type"] == "resolve_conflicts_with_ai" for effect in effects)
        if not resolves and len({rule.condition.label for rule in step.rules} - {None}) < 2:
            return step
        agent = self._agent(
            node.having(instruction="resolve-conflicts", edit="true", session="refresh"), None
        )
        return replace(step, agent=replace(agent, rules=(), gates=()))

    def _single(self, node: Node, parent: Node | None) -> AgentStep | CallStep:
        if _is_system(node):
            raise node.error("a parallel sub-step cannot be a system step", "Make it a step of its own.")
        if node["kind"] and (node["kind"].text() == "workflow_call") != bool(node["call"]):
            raise node["kind"].error(
                "`call` and `kind: workflow_call` go together", "Add `call`, or drop `kind`."
            )
        if not node["call"]:
            self._refuse(node, ("args", "vars", "overrides", "concurrency"), "an agent step", "Remove it.")
            return self._agent(node, parent)
        self._refuse(node, (*_AGENT_ONLY, *_RIGHTS), "a call", "Set it in the called workflow.")
        step = CallStep(**self._common(node, parent), workflow=self._load_callee(node))
        check_call_rules(step)
        return step

    def _parallel(self, node: Node) -> ParallelStep:
        self._refuse(
            node, (*_AGENT_ONLY, "required_permission_mode"), "a parallel step", "Set it on the sub-steps."
        )
        if not check_unique((sub["name"] for sub in sub_steps(node)), "sub-step name"):
            raise node["parallel"].error("`parallel` has no sub-steps", "List at least one.")
        layers = self._resources.settings.gate_overrides
        configured = tuple(gate for layer in layers for gate in layer.steps.get(node["name"].text(), ()))
        step = ParallelStep(
            **self._common(node, None, configured),
            steps=tuple(self._single(sub, node) for sub in sub_steps(node)),
            concurrency=node["concurrency"].integer() or None,
            selection=self._selection(node),
        )
        check_aggregates(step, self._warn)
        return step

    def _selection(self, node: Node) -> Selection | None:
        pool, selection = node["parallel"]["pool"], node["parallel"]["selection"]
        if not pool.value:
            return None
        for sub in sub_steps(node):
            self._refuse(sub, ("call",), "a sub-step of a dynamic parallel step", "Use an agent sub-step.")
        for sub in pool:
            if not sub["description"].value:
                raise sub.error(
                    "this pool entry has no `description`", "Say when the selector should pick it."
                )
        return Selection(
            tuple(sub["name"].text() for sub in pool),
            self._selector(selection["selector"]),
            selection["mode"].value == "cumulative",
            tuple(check_report_name(name.text(), name.place) for name in selection["reports"]),
        )

    def _selector(self, node: Node) -> Selector:
        return Selector(
            self._resources.persona(node["persona"]), self._resources.text("instruction", node["instruction"])
        )

    def _agent(self, node: Node, parent: Node | None) -> AgentStep:
        resources = self._resources
        group = parent or node
        # A parallel step's `edit: false` binds its sub-steps, and its `edit: true` grants them nothing.
        edit = node["edit"].flag() if node["edit"] else None if group["edit"].flag(True) else False
        floor = node["required_permission_mode"]
        if resources.settings.resolver_has_all_tools and node["instruction"].value == "resolve-conflicts":
            floor = floor.holding("full")
        persona = resources.persona(node["persona"])
        persona_key = persona.name.removesuffix(".md").rpartition("/")[2] if persona else None
        configured = resources.settings.gates_for(node["name"].text(), persona_key, edit=edit)
        schema = node["structured_output"]["schema_ref"]
        step = AgentStep(
            **self._common(node, parent, configured),
            workflow=self._document["name"].text(),
            persona=persona,
            tags=node["tags"].texts(),
            instruction=resources.text("instruction", node["instruction"]) or "{task}",
            policies=resources.many("policy", node["policy"]),
            knowledge=resources.many("knowledge", node["knowledge"]),
            edit=edit,
            required_permission_mode=cast(Permission | None, floor.optional_text()),
            allow_git_commit=(node["allow_git_commit"] or group["allow_git_commit"]).flag(),
            pass_previous_response=node["pass_previous_response"].flag(True),
            session=cast(Literal["continue", "refresh", "compact"], node["session"].value or "continue"),
            session_key=node["session_key"].optional_text(),
            reports=self._reports(node["output_contracts"]["report"]),
            schema=resources.schema(schema) if schema else None,
            mcp_servers=resources.mcp_servers(node),
            dynamic_facets=self._dynamic_facets(node["dynamic_facets"]),
            completion_retry=self._retry(node["completion_retry"] or node["review_completion"]),
            target=self._target(node, group),
            workflow_target=self._workflow_target,
            promotions=tuple(entry["at"].integer() for entry in node["promotion"]),
        )
        choose_agent(resources.settings, step)  # Routes that disagree are refused before any agent runs.
        return replace(step, team=self._team(node["team_leader"], step)) if node["team_leader"] else step

    def _target(self, node: Node, group: Node) -> ProviderTarget:
        lookup = self._resources.lookup
        names = node["capabilities"] or group["capabilities"] or self._document["capabilities"]
        presets = ProviderTarget(options=read_presets(names, lookup))
        return combine(presets, read_target(group, lookup), read_target(node, lookup))

    def _reports(self, nodes: Node) -> tuple[OutputContract, ...]:
        names = [n["name"].holding(check_report_name(n["name"].text(), n["name"].place)) for n in nodes]
        return tuple(
            OutputContract(
                name,
                self._resources.text("report_format", node["format"]),
                self._resources.text("report_format", node["order"]) or None,
                node["use_judge"].flag(True),
            )
            for name, node in zip(check_unique(names, "report"), nodes, strict=True)
        )

    def _dynamic_facets(self, node: Node) -> DynamicFacets | None:
        if not node:
            return None
        pool = self._resources.pool(node["pool"])
        return DynamicFacets(pool, self._selector(node["selector"]), node["max_selected"].integer() or None)

    def _retry(self, node: Node) -> CompletionRetry | None:
        if not node:
            return None
        least = node["min_retry"].integer()
        most = node["max_retry"].integer(max(least, 4))
        if least > most:
            raise node.error(f"`min_retry` is {least} and `max_retry` only {most}", "Lower `min_retry`.")
        instruction = self._resources.text("instruction", node["retry_instruction"])
        return CompletionRetry(instruction or _RETRY_INSTRUCTION, least, most)

    def _team(self, node: Node, step: AgentStep) -> Team:
        member = replace(
            step, rules=(), reports=(), gates=(), schema=None, completion_retry=None, session="refresh"
        )
        inspect = node["inspect_tools"]
        if isinstance(inspect.value, list):
            tools = read_tools(inspect, choose_agent(self._resources.settings, member).provider)
        else:
            tools = ("Read", "Glob", "Grep") if inspect.flag(True) else ()
        leader = replace(
            member,
            persona=self._resources.persona(node["persona"]) or step.persona,
            edit=False,
            required_permission_mode=None,
            allowed_tools=tools,
        )
        floor = cast(Permission | None, node["part_permission_mode"].optional_text())
        worker = replace(
            member,
            persona=self._resources.persona(node["part_persona"]) or step.persona,
            tags=node["part_tags"].texts() or step.tags,
            instruction="{task}",
            pass_previous_response=False,
            edit=node["part_edit"].flag() if node["part_edit"] else step.edit,
            required_permission_mode=floor or step.required_permission_mode,
        )
        provider = choose_agent(self._resources.settings, worker).provider
        if provider in ("codex", "command"):
            self._refuse(
                node, ("part_allowed_tools",), "a team on this provider", "Use `part_permission_mode`."
            )
        if listed := node["part_allowed_tools"]:
            worker = replace(worker, allowed_tools=read_tools(listed, provider))
        return Team(
            leader,
            worker,
            (node["max_concurrency"] or node["max_parts"]).integer(3),
            node["initial_max_parts"].integer() or None,
            node["timeout_ms"].integer(900_000),
            node["fail_on_part_error"].flag(),
        )
