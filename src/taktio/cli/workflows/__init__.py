"""The options of the workflow commands. The modules that serve them are imported only when one is run."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from importlib import import_module
from typing import Any

from taktio.cli.options import add_json, add_store, count

__all__ = ["configure"]

TASK_ACTIONS = ("diff", "try", "merge", "sync", "instruct", "retry", "delete")


def configure(command: str, parser: ArgumentParser) -> None:
    _CONFIGURERS[command](parser)


def _serve(parser: ArgumentParser, module: str, function: str) -> None:
    def run(arguments: Namespace) -> int | None:
        return getattr(import_module(f"{__name__}.{module}"), function)(arguments)  # type: ignore[no-any-return]

    parser.set_defaults(run=run)


def _issue(text: str) -> int:
    return count(text.removeprefix("#"))


def _agent_options(parser: ArgumentParser) -> None:
    parser.add_argument("--provider", help="claude, codex, openai, anthropic, command or mock")
    parser.add_argument("--model", help="the provider's name for the model")


def _limit_options(parser: ArgumentParser) -> None:
    parser.add_argument("--max-cost", type=float, metavar="DOLLARS", help="of one run (default: 200)")
    parser.add_argument("--ignore-exceed", action="store_true", help="go on past the workflow's max_steps")


def _running_options(parser: ArgumentParser) -> None:
    _agent_options(parser)
    _limit_options(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only how the run ended")
    add_json(parser)
    add_store(parser)


def _task_options(parser: ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="TEXT", help='the task, or "#N" for an issue')
    parser.add_argument("-t", "--task", help="the task, to run with no conversation; - reads standard input")
    parser.add_argument("-i", "--issue", type=_issue, metavar="N", help="take the task from a GitHub issue")
    parser.add_argument("-b", "--branch", help="commit the work on this branch, and leave the checkout alone")
    parser.add_argument(
        "--pr", type=_issue, metavar="N", help="answer a pull request's review, on its branch"
    )
    parser.add_argument(
        "-c", "--continue", dest="goes_on", action="store_true", help="take up the last conversation"
    )
    parser.add_argument(
        "--auto-pr", action=BooleanOptionalAction, help="push the branch and open a pull request"
    )
    parser.add_argument("--draft", action=BooleanOptionalAction, help="open the pull request as a draft")
    parser.add_argument("--repo", metavar="OWNER/NAME", help="of the issue and the pull request")
    parser.set_defaults(pipeline=False, skip_git=False)


def _workflow_option(parser: ArgumentParser) -> None:
    parser.add_argument("-w", "--workflow", help="a workflow's name, or its file")


def _bare(parser: ArgumentParser) -> None:
    parser.usage = "taktio [-w WORKFLOW] [-t TASK] [options]\n       taktio COMMAND ..."
    _workflow_option(parser)
    _task_options(parser)
    parser.add_argument("--pipeline", action="store_true", help="unattended: branch, run, commit and push")
    parser.add_argument("--skip-git", action="store_true", help="with --pipeline, only run")
    _running_options(parser)
    _serve(parser, "starting", "bare")


def _exec(parser: ArgumentParser) -> None:
    _task_options(parser)
    _running_options(parser)
    _serve(parser, "starting", "instant")


def _add(parser: ArgumentParser) -> None:
    _workflow_option(parser)
    _task_options(parser)
    _agent_options(parser)
    _limit_options(parser)
    add_json(parser)
    _serve(parser, "starting", "add")


def _run(parser: ArgumentParser, *, watch: bool = False) -> None:
    text = "how many tasks at once (default: `concurrency` in config.yaml, or 1)"
    parser.add_argument("-j", "--concurrency", type=count, metavar="N", help=text)
    _running_options(parser)
    parser.set_defaults(watch=watch)
    _serve(parser, "queue", "drain")


def _list(parser: ArgumentParser) -> None:
    actions = TASK_ACTIONS
    parser.add_argument("verb", nargs="?", choices=actions, help="what to do with the task")
    parser.add_argument("name", nargs="?", metavar="TASK", help="its number, its branch, or a part of its id")
    parser.add_argument("words", nargs="*", metavar="TEXT", help="for instruct: what to do next")
    _agent_options(parser)
    _limit_options(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    parser.add_argument("--non-interactive", action="store_true", help="ask nothing, even on a terminal")
    parser.add_argument("--action", choices=actions, help=SUPPRESS)  # These three are takt's spellings.
    parser.add_argument("-b", "--branch", help=SUPPRESS)
    parser.add_argument("--format", choices=("text", "json"), help=SUPPRESS)
    add_json(parser)
    add_store(parser)
    _serve(parser, "queue", "list_tasks")


def _global_option(parser: ArgumentParser) -> None:
    parser.add_argument("--global", dest="user", action="store_true", help="in ~/.takt, not the project")


def _workflow(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="{init,doctor,graph,list,schema}")

    def command(name: str, summary: str) -> ArgumentParser:
        child: ArgumentParser = commands.add_parser(name, help=summary, description=f"{summary}.")
        _serve(child, "authoring", f"workflow_{name}")
        return child

    init = command("init", "Write a workflow to start from")
    init.add_argument("name")
    init.add_argument("--description", default="")
    _global_option(init)
    doctor = command("doctor", "Check workflows; exits 0 if they can run")
    doctor.add_argument("workflows", nargs="*", metavar="WORKFLOW", help="by default, all of the project's")
    _agent_options(doctor)
    add_json(doctor)
    command("graph", "Print a workflow as a Mermaid flowchart").add_argument("workflow")
    add_json(command("list", "List the workflows that can be run by name"))
    command("schema", "Print the JSON Schema of the format, for editors")


def _eject(parser: ArgumentParser) -> None:
    text = "a workflow; or persona, policy, knowledge, instruction or output-contract, and then a facet"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)
    _global_option(parser)
    _serve(parser, "authoring", "eject")


def _catalog(parser: ArgumentParser) -> None:
    kinds = ("personas", "policies", "knowledge", "instructions", "output-contracts")
    parser.add_argument("kind", nargs="?", choices=kinds, help="by default, all of them")
    add_json(parser)
    _serve(parser, "authoring", "catalog")


def _prompt(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="WORKFLOW")
    _workflow_option(parser)
    parser.add_argument("-t", "--task", default="<the task>", help="to put into the prompts")
    _serve(parser, "authoring", "prompt")


_CONFIGURERS: dict[str, Any] = {
    "": _bare,
    "exec": _exec,
    "add": _add,
    "run": _run,
    "watch": lambda parser: _run(parser, watch=True),
    "list": _list,
    "workflow": _workflow,
    "eject": _eject,
    "catalog": _catalog,
    "prompt": _prompt,
}
