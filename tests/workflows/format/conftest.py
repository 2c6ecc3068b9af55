import json
from textwrap import dedent

import pytest

from taktio.workflows import WorkflowError, load
from taktio.workflows.format.config import load_settings


class Project:
    """A project and a home folder of its own, with nothing from the real environment."""

    def __init__(self, root):
        self.root = root
        self.env = {"HOME": str(root / "home")}

    def write(self, name, content):
        path = self.root / name.replace("~", "home/.takt")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, bytes):
            content = (
                dedent(content) if isinstance(content, str) else json.dumps(content, indent=1)
            ).encode()
        path.write_bytes(content)
        return path

    def settings(self, **flags):
        return load_settings(self.root, env=self.env, **flags)

    def load(self, name):
        return load(name, settings=self.settings())

    def workflow(self, content):
        return self.load(self.write("w.yaml", content))

    def with_step(self, top=None, **fields):
        step = {"name": "s", "rules": [{"condition": "ok", "next": "COMPLETE"}]} | fields
        return self.workflow({"name": "w", "steps": [step]} | (top or {}))

    def step(self, top=None, **fields):
        return self.with_step(top, **fields).steps[0]

    @staticmethod
    def refusal(action, *args, **kwargs):
        with pytest.raises(WorkflowError) as caught:
            action(*args, **kwargs)
        assert caught.value.problem.fix
        return str(caught.value)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
