from datetime import datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID

import pydantic

from taktio import Exec


class Verdict(Enum):
    PAID = "paid"


class Receipt(pydantic.BaseModel):
    id: UUID = UUID(int=7)
    at: datetime = datetime(2026, 3, 1, 12, 30)
    verdict: Verdict = Verdict.PAID
    amount: Decimal = Decimal("4.50")
    tags: set[str] = {"gift"}
    file: Path = Path("a.pdf")


def test_a_browser_gets_a_result_as_its_json(store):
    async def refund():
        return Receipt()

    async def results():
        return [event.result async for event in store.events("refund")]

    Exec(store.run("refund", refund))
    assert Exec(results()) == [Receipt().model_dump(mode="json")]
