import os

import pytest

from taktio._project import read_document

PLAIN = """\
name: 確認
steps:
  - name: проверка
    edit: no
    model: 4.10
    instruction: |
      One.
      Two.
    rules:
      - {condition: yes, next: COMPLETE}
      - {condition: No, next: ABORT}
      - {condition: true, next: ABORT}
"""


def test_scalars_keep_their_text(project):
    step = project.workflow(PLAIN).steps[0]
    assert [rule.condition.label for rule in step.rules] == ["yes", "No", "true"]
    assert (step.name, step.edit, step.target.model) == ("проверка", False, "4.10")
    assert step.instruction == "One.\nTwo."


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.rstrip().encode(),
        (PLAIN + "---\n").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "no-last-newline", "empty-second-document"],
)
def test_files_as_people_save_them(project, saved):
    assert project.workflow(saved) == project.workflow(PLAIN)


def test_facets_and_schemas_saved_on_windows(project):
    project.write(".takt/facets/instructions/base.md", "\ufeffBase\r\n".encode())
    project.write(".takt/facets/instructions/i.md", "\ufeff{extends:base}\r\nMore\r\n".encode())
    project.write(".takt/schemas/x.json", '\ufeff{"type": "object"}\r\n'.encode())
    step = project.step(instruction="i", structured_output={"schema_ref": "x"})
    assert (step.instruction, step.schema) == ("Base\nMore", {"type": "object"})


def test_anchors_and_merge_keys(project):
    workflow = project.workflow("""
        name: w
        x-base: &base {persona: coder, edit: true, rules: [{condition: ok, next: COMPLETE}]}
        steps:
          - {name: a, edit: false, <<: *base}
          - {<<: *base, name: b}
    """)
    assert [(s.persona.name, s.edit) for s in workflow.steps] == [("coder", False), ("coder", True)]
    assert workflow.warnings == ()


def test_plain_data_is_typed_as_in_yaml_1_2(project):
    path = project.write("d.yaml", "[yes, true, 'true', 010, 1.5, ~, 2024-01-02, 12:30]")
    assert read_document(path).data() == ["yes", True, "true", 10, 1.5, None, "2024-01-02", "12:30"]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))
BROKEN = {
    "w.yaml:1: the file is empty": "",
    "w.yaml:1: expected a mapping": "- a",
    "w.yaml:3: invalid YAML": "name: w\nsteps:\n\t- name: a",
    "Indent with spaces, not tabs": "steps:\n\t- name: a",
    "Remove the Markdown fence": "```yaml\nname: w\n```",
    "Replace the no-break space": "name:\xa0w\nsteps: []",
    "w.yaml:2: the key 'name' is also on line 1": "name: a\nname: b",
    "w.yaml:3: a second YAML document": "name: a\n---\nname: b",
    "w.yaml:1: the tag": "name: !!python/object/apply:os.getcwd []",
    "the alias *a has no finished anchor": "name: &a [*a]",
    "w.yaml:2: unreadable text": "name: a\ndescription: café x\n".encode("latin-1"),
    "over the limit of 1 MiB": "#" * (2**20 + 1),
    "w.yaml:1: values are nested over the limit of 64": "[" * 100_000,
    "w.yaml:64: values are nested": TOWER,
    "over the limit of 50,000 values": BOMB,
    "w.yaml:4: steps[0].instruction: expected text": "name: w\nsteps:\n- name: a\n  instruction: {task}",
}


@pytest.mark.parametrize("message", BROKEN)
def test_unreadable_files_are_refused(project, message):
    assert message in project.refusal(project.workflow, BROKEN[message])


def test_a_pipe_is_refused_without_waiting(project):
    os.mkfifo(project.root / "pipe.yaml")
    assert "not a regular file" in project.refusal(project.load, "pipe.yaml")


def test_messages_hold_no_terminal_codes(project):
    assert "\x1b" not in project.refusal(project.load, "\x1b[2J")
