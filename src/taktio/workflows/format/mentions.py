"""The steps, personas, tags and roles that the settings name, set against those of a workflow."""

from collections.abc import Collection, Iterator

from taktio._project import Place, Problem, did_you_mean, quote

from .model import AgentStep, Workflow
from .settings import Settings

_ROLES = "assistant", "judge", "loop-judge", "review-completion-judge", "selector"


def near_misses(root: Workflow, settings: Settings) -> Iterator[Problem]:
    """Settings serve every workflow and loop, so a name that this one lacks is only doubtful."""
    members = [step for workflow in root.tree() for step in workflow.members()]
    agents = [step for step in members if isinstance(step, AgentStep)]
    agents += [member for step in agents if step.team for member in (step.team.leader, step.team.worker)]
    steps, tags = [step.name for step in members], [tag for step in agents for tag in step.tags]
    personas = [step.persona.name for step in agents if step.persona]
    routes = settings.routes
    yield from _near("a route", "step", routes.steps, [*steps, *(f"{s.workflow}/{s.name}" for s in agents)])
    yield from _near("a route", "persona", routes.personas, personas)
    yield from _near("a route", "tag", routes.tags, tags)
    yield from _near("a route", "internal agent", routes.internal_agents, _ROLES)
    for rights in settings.permissions.values():
        yield from _near("`step_permission_overrides`", "step", rights.steps, steps)
    stems = [name.removesuffix(".md").rpartition("/")[2] for name in personas]
    for layer in settings.gate_overrides:
        yield from _near("`workflow_overrides`", "step", layer.steps, steps)
        yield from _near("`workflow_overrides`", "persona", layer.personas, stems)


def _near(setting: str, what: str, named: Collection[str], known: Collection[str]) -> Iterator[Problem]:
    unnamed = [name for name in known if name not in named]
    for name in named:
        if name not in known and (guess := did_you_mean(name, unnamed, cutoff=0.75)):
            cause = f"{setting} names the {what} {quote(name)}, and this workflow has none"
            yield Problem(Place("settings"), cause, guess)
