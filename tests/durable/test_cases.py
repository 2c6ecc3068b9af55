from functools import partial

import pytest

from tests.conftest import HOSTS
from tests.durable.cases import Cases
from tests.durable.nested_cases import NestedCases
from tests.durable.support import crash


class Embedded:
    def __init__(self, store, host):
        self._store = store
        self._host = host
        self.approve = partial(store.approve, "run")
        self.deny = partial(store.deny, "run")
        self.check = partial(store.check, "run")
        self.resolve = partial(store.resolve, "run")

    def run(self, function, *args, budget=None):
        return self._host(self._store.run("run", function, *args, budget=budget))

    def survive(self, function, *args, budget=None):
        crash(self._store.run("run", function, *args, budget=budget))
        return self.run(function, *args)


class TestOnSQLite(Cases):
    @pytest.fixture(params=["exec", "asyncio", "trio"])
    def runs(self, request, store):
        return Embedded(store, HOSTS[request.param])


class TestInsideStepsOnSQLite(NestedCases):
    @pytest.fixture(params=["exec", pytest.param("asyncio", marks=pytest.mark.slow)])
    def runs(self, request, store, monkeypatch):
        monkeypatch.setattr("taktio.durable.run.journal.STRAY_SECONDS", 1.0)
        monkeypatch.setattr("taktio.durable.run.journal.GUESS_SECONDS", 0.1)
        return Embedded(store, HOSTS[request.param])
