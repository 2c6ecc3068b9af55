"""`taktio`, `taktio exec` and `taktio add`: from options, an issue or a conversation to a request."""

import os
import re
import sys
from argparse import Namespace

from msgspec.structs import replace

from taktio import Exec
from taktio._project import GitError, git
from taktio.cli import exits
from taktio.cli.exits import CommandError
from taktio.cli.options import open_store
from taktio.cli.terminal import print_json, say, tell
from taktio.cli.workflows import running
from taktio.cli.workflows.view import at_terminal, choose
from taktio.workflows import delivery, github, queue
from taktio.workflows.folder import new_run_id
from taktio.workflows.format import Settings, load, load_settings
from taktio.workflows.plan import TASK_BYTES, check_task, make_plan
from taktio.workflows.program import budget_for
from taktio.workflows.records import RunRequest


def bare(arguments: Namespace) -> int:
    if re.fullmatch(r"\S+\.ya?ml", words := " ".join(arguments.words)):
        raise CommandError(f'{words} would be taken for the task; write `taktio -w {words} -t "the task"`')
    if arguments.pipeline and not arguments.workflow:
        raise CommandError("--pipeline needs a workflow; name one with -w, as in `-w default`")
    return _start(arguments, arguments.workflow, ("run", "queue"))


def instant(arguments: Namespace) -> int:
    return _start(arguments, "instant", ("run",))


def add(arguments: Namespace) -> int:
    return _start(arguments, arguments.workflow or "default", ("queue",))


def _start(arguments: Namespace, workflow: str | None, actions: tuple[str, ...]) -> int:
    """`actions` are what the command can do with a task, the usual one first."""
    words = " ".join(arguments.words)
    if re.fullmatch(r"#[0-9]+", words):
        arguments.issue, words = int(words[1:]), ""
    if words and arguments.task is not None:
        raise CommandError(
            f"the task is given twice, with -t and as {words!r}; put it all in one pair of quotes"
        )
    is_given = arguments.task is not None or arguments.issue is not None or arguments.pr is not None
    if arguments.goes_on and (is_given or arguments.pipeline):
        raise CommandError("-c takes up a conversation, and this command opens none; leave one of them out")
    opens_talk = at_terminal() and not arguments.pipeline and actions != ("queue",)
    if arguments.pipeline and not (is_given or words):
        raise CommandError("--pipeline needs a task; pass -t TASK, -i ISSUE or --pr N")
    settings = load_settings()
    if arguments.issue or arguments.pr:
        settings.require_github()
    if workflow is None:
        from taktio.cli.workflows.chat import choose_workflow

        if (workflow := choose_workflow(settings)) is None:
            return exits.OK
    request = _request(arguments, workflow)
    if arguments.pr is not None:
        return _act(actions[0], _for_pull_request(request, arguments, words, actions[0]), arguments, settings)
    if is_given or (words and not opens_talk and not arguments.goes_on):
        return _act(actions[0], replace(request, task=_given_task(arguments, words)), arguments, settings)
    if actions == ("queue",) and not (at_terminal() or arguments.goes_on):
        return _act("queue", replace(request, task=_standard_input()), arguments, settings)
    return _converse(request, words, actions, arguments)


def _request(arguments: Namespace, workflow: str) -> RunRequest:
    if arguments.skip_git and (arguments.auto_pr or arguments.branch):
        raise CommandError(
            "--skip-git makes no branch and no pull request; leave it out, or -b and --auto-pr"
        )
    return RunRequest(
        workflow=workflow,
        task="",
        project_dir=os.getcwd(),
        provider=arguments.provider,
        model=arguments.model,
        attended=at_terminal() and not arguments.pipeline,
        pipeline=arguments.pipeline,
        branch=arguments.branch,
        worktree=not arguments.pipeline and bool(arguments.branch or arguments.auto_pr),
        push=arguments.pipeline and not arguments.skip_git,
        auto_pr=arguments.auto_pr,
        issue=arguments.issue,
        max_cost=arguments.max_cost,
        ignore_exceed=arguments.ignore_exceed,
    )


def _for_pull_request(request: RunRequest, arguments: Namespace, words: str, action: str) -> RunRequest:
    if arguments.issue or arguments.branch or arguments.auto_pr:
        raise CommandError("--pr works on that pull request's own branch; leave out -i, -b and --auto-pr")
    project, extra = request.project_dir, _given_task(arguments, words)
    try:
        pull = Exec(github.read_pull(project, arguments.pr, arguments.repo))
        review = Exec(github.review_as_task(project, pull, arguments.repo))
        request = replace(request, task=f"{review}\n\n{extra}".strip(), pr=arguments.pr)
        if not request.task:
            raise CommandError(f"#{arguments.pr} has no review and no comment; say what to do with -t")
        is_here = Exec(git(project, "branch", "--show-current")) == pull.head_ref_name
        if arguments.skip_git or (is_here and action == "run" and not arguments.pipeline):
            return request  # As any run in the checkout, it commits nothing.
        Exec(delivery.fetch(project, pull.own_branch(), must=True))
    except GitError as error:
        raise CommandError(f"cannot take up #{arguments.pr}: {error}", code=running.ISSUE_FAILED) from None
    return replace(
        request,
        branch=pull.own_branch(),
        base_branch=pull.base_ref_name,
        push=True,
        worktree=not arguments.pipeline,
    )


def _given_task(arguments: Namespace, words: str) -> str:
    task = _standard_input() if arguments.task == "-" else arguments.task or words
    if arguments.issue is None:
        return task
    try:
        issue = Exec(github.issue_as_task(os.getcwd(), arguments.issue, arguments.repo))
    except GitError as error:
        raise CommandError(
            f"cannot read issue #{arguments.issue}: {error}", code=running.ISSUE_FAILED
        ) from None
    return f"{issue}\n\n{task}".strip()


def _standard_input() -> str:
    content = sys.stdin.buffer.read(TASK_BYTES + 1)
    if len(content) > TASK_BYTES:
        raise CommandError("the task is over the limit of 1 MiB; name a file in it instead")
    return content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").strip()


def _converse(request: RunRequest, opening: str, actions: tuple[str, ...], arguments: Namespace) -> int:
    from taktio.cli.workflows.chat import Chat

    settings = load_settings(provider=request.provider, model=request.model)
    talk = Chat(load(request.workflow, settings=settings), settings, opening, goes_on=arguments.goes_on)
    while (task := talk.task()) is not None:
        action: str | None = actions[0]
        if len(actions) > 1 and at_terminal():
            action = choose("run, queue, talk or cancel", (*actions, "talk", "cancel"), action)
        if action in actions:
            ready = replace(
                request, task=task, interactive=action == "run", assistant_calls=talk.assistant.calls
            )
            return _act(action or "", ready, arguments, settings)
        if action != "talk":
            break
    if not at_terminal():
        raise CommandError("the input ended with no task; pass -t TASK, or end the conversation with /go")
    tell("Nothing was run.")
    return exits.OK


def _act(action: str, request: RunRequest, arguments: Namespace, settings: Settings) -> int:
    check_task(request.task)
    request = replace(request, worktree=request.worktree or action == "queue")
    request = request.with_pull_request(settings.git, arguments.draft, arguments.repo)
    if arguments.draft and not request.pull_request:
        raise CommandError("--draft is for the pull request of --auto-pr; add that")
    if action == "queue":
        return _enqueue(request, arguments)
    arguments.quiet = arguments.quiet or settings.minimal_output
    run_id = new_run_id(request.task)
    branch = request.branch or (settings.git.default_branch_prefix + run_id if request.push else None)
    request = replace(request, run_id=run_id, branch=branch)
    budget = budget_for(arguments.max_cost)
    plan = make_plan(request)  # A broken workflow must not leave a store behind.
    with open_store(arguments, create=True) as store:
        return running.drive(store, request, arguments, budget, plan)


def _enqueue(request: RunRequest, arguments: Namespace) -> int:
    try:
        task = Exec(queue.add(request, shares_branch=request.pr is not None))
    except GitError as error:
        raise CommandError(str(error), code=running.GIT_FAILED) from None
    if arguments.json:
        print_json(
            {"id": task.id, "status": task.status, "branch": task.branch, "workflow": request.workflow}
        )
    else:
        say(f"Queued {task.id}\nRun the queue with: taktio run")
    return exits.OK
