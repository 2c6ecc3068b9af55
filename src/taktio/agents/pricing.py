"""What tokens cost."""

from __future__ import annotations

import re
import time
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from taktio.agents.messages import Usage

__all__ = ["Prices", "Tally", "cost_of", "estimate_tokens", "prices_of"]

# Nobody can run these on a machine of their own, so behind an unknown address there is still the maker.
_CLOSED_MODEL = re.compile(r"(?:.*/)?((?:gpt-\d|chatgpt|o\d|claude-|gemini-|grok-|text-embedding-)[^/]*)")
_MEDIA = re.compile(rb"[A-Za-z0-9+/]{2000,}")
_MEDIA_TOKENS = 1500  # About what a large image or a page costs.
_BYTES_A_TOKEN = 4
_FRESH_SECONDS = 900  # Some prices depend on the time of day.


class Prices(Struct, frozen=True, kw_only=True):
    """Dollars per million tokens.

    Attributes:
        input: For input.
        output: For output, reasoning included.
        cache_read: For input read from a cache. By default it costs as other input does.
        cache_write: For input written to a cache, likewise.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def cost(self, usage: Usage) -> float:
        """The dollars that `usage` comes to."""
        millionths = usage.input_tokens * self.input + usage.output_tokens * self.output
        if self.cache_read is not None:
            millionths += usage.cache_read_tokens * (self.cache_read - self.input)
        if self.cache_write is not None:
            millionths += usage.cache_write_tokens * (self.cache_write - self.input)
        return millionths / 1e6


class Tally(Struct):
    """A running total. Once tokens have been spent at an unknown price, its cost is unknown too."""

    usage: Usage = Usage()
    _dollars: float | None = None
    _has_unknown: bool = False

    def add(self, usage: Usage, cost: float | None) -> None:
        self.usage += usage
        if cost is not None:
            self._dollars = (self._dollars or 0.0) + cost
        elif usage.total_tokens:
            self._has_unknown = True

    @property
    def cost(self) -> float | None:
        return None if self._has_unknown else self._dollars


def cost_of(usage: Usage, model: str, url: str = "") -> float | None:
    """The dollars that one call came to at list prices, or None if those are unknown."""
    prices = prices_of(model, url, usage.input_tokens)
    return None if prices is None else prices.cost(usage)


def prices_of(model: str, url: str = "", input_tokens: int = 0) -> Prices | None:
    """A model's list prices, from the table that comes with `genai-prices`. Nothing is fetched.

    Args:
        model: Its name, as asked for or as the server gave it.
        url: Where it is served. At an unknown address, only models with closed weights have a price.
        input_tokens: The size of the call, as long prompts may cost more for each token.
    """
    for start, prices in _tiers(model, url, time.time() // _FRESH_SECONDS):
        if input_tokens > start:
            return prices
    return None


def estimate_tokens(request: bytes, characters_received: int) -> Usage:
    """A guess at what a call spent whose stream broke before it said, from the request's body."""
    text, media = _MEDIA.subn(b"", request)
    sent, received = (-(-size // _BYTES_A_TOKEN) for size in (len(text), characters_received))
    return Usage(sent + media * _MEDIA_TOKENS, received)


@lru_cache(maxsize=256)
def _tiers(model: str, url: str, _period: float) -> list[tuple[int, Prices]]:
    """Prices by the input that they start above, longest first. The library takes 400 µs for each answer."""
    if (listed := _listed(model, url)) is None:
        return []
    rates = {name: getattr(listed, f"{name}_mtok", None) for name in Prices.__struct_fields__}

    def above(start: int, rate: Any) -> float:
        reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
        return float(reached[-1] if reached else getattr(rate, "base", rate))

    starts = {-1, *[tier.start for rate in rates.values() for tier in getattr(rate, "tiers", ())]}
    known = {"input": 0, "output": 0} | {name: rate for name, rate in rates.items() if rate is not None}
    return [
        (start, Prices(**{name: above(start, rate) for name, rate in known.items()}))
        for start in sorted(starts, reverse=True)
    ]


def _listed(model: str, url: str) -> Any:
    lookups: list[tuple[str, str | None]] = []
    if urlsplit(url).scheme == "https":  # Every vendor's is, and a local server need not load the table.
        lookups.append((model, url))
    if closed := _CLOSED_MODEL.fullmatch(model.lower()):
        lookups.append((closed[1], None))
    for name, address in lookups:
        import genai_prices

        try:
            return genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=address).model_price
        except LookupError:
            pass
    return None
