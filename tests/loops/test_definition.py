import re
from pathlib import Path

import pytest

from taktio import loops

PLAIN = "objective: x\naction: {command: a}\ngates: {command: b}\n"


def load(text):
    Path("job.yaml").write_text(text)
    return loops.load("job.yaml")


def test_the_field_and_not_the_spelling_gives_the_type():
    loop = load(
        "objective: 2026\naction: {command: [sleep, 1.10], idempotent: yes}\ngates: {command: true}\n"
        "triggers: [{every: 1h 30m}, manual]"
    )
    assert (loop.name, loop.objective, loop.action.command) == ("job", "2026", ("sleep", "1.10"))
    assert loop.action.idempotent and loop.triggers[0].every == 5400


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("budgt: {}", "job.yaml:4: budgt: there is no such field. Did you mean 'budget'?"),
        ("budget:\n  item:\n    attempts: 0", "job.yaml:6: budget.item.attempts"),
        ("triggers:\n- manual\n- cron: 61 * * * *", "job.yaml:6: triggers[1].cron"),
        ("triggers: {every: 10}", "with its unit"),
        ("triggers: {every: 1m, timezone: UTC}", "applies only with cron"),
        ("triggers: {webhook: {port: 1}}", "webhook.secret_env: this field is required"),
        ("triggers: queue", "add `intake`"),
        ("timezone: Mars/Base", "no time zone"),
        ("workspace: {isolation: worktre}", "Did you mean 'worktree'?"),
        ("publish: {command: 'echo {item.title}'}", "$ITEM_FIELD"),
        ("publish: {python: 'gone.py:f'}", "cannot import gone.py"),
        ("publish: {agent: nobody}", "there is no agent"),
        ("classify: kind\nroutes: {a: {skip: true, what: 1}}", "there is no such field"),
        ("allow: {tools: read}", "allow.tools"),
        ("version: 2", "upgrade"),
    ],
)
def test_a_refusal_names_the_line_and_the_field(more, message):
    with pytest.raises(loops.LoopError, match=re.escape(message)):
        load(PLAIN + more)


@pytest.mark.parametrize("gates", ["", "gates: {agent: a}"])
def test_the_maker_cannot_pass_its_own_work(gates):
    with pytest.raises(loops.LoopError, match=r"gates: .*cannot"):
        load(f"objective: x\nagents: {{a: mock}}\naction: {{agent: a}}\n{gates}")


def test_a_loop_may_tighten_its_contracts_budget_and_not_loosen_it(make):
    contract = Path(__file__).parents[2] / "examples/loops/ci-repair/contract.json"
    loose = make(contract=contract, budget={"item": {"attempts": 9, "time": "9h"}}).budget
    assert (loose.item.attempts, loose.item.time, loose.run.time) == (3, 1800, 1800)
    assert make(contract=contract, budget={"item": {"attempts": 1}}).budget.item.attempts == 1


def test_a_misspelt_word_for_a_trigger_is_named(make):
    with pytest.raises(loops.LoopError, match=r"triggers\[0\]\.Queue: .*\. Did you mean 'queue'\?"):
        make(triggers="Queue")
