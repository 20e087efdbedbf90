"""The rules of budgets: what a run spends from, and when it may make its next request.

A budget has a sliding window for each measure. Tokens and money are known only after a request, so
those in flight can overshoot them. A request is counted as it is let through, and never does.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import trio

from ..usage import Budget, Usage
from .flow import Flow
from .records import Spending
from .table import Window, Windows, scope_of

_NANO = 10**9  # windows count whole numbers, so money is in billionths of a dollar

Amounts = Mapping[str, int]
ONE_REQUEST: Amounts = {"requests": 1}


class Account(NamedTuple):
    """A budget, as it applies to one tenant or, with ``None``, to all."""

    budget: Budget
    tenant: str | None = None
    only_requests: bool = False  # its other limits are not to hold this request back

    @property
    def is_shared(self) -> bool:
        return self.budget.name is not None

    @property
    def limits(self) -> Amounts:
        budget = self.budget
        limits: dict[str, float | None] = {"requests": budget.requests}
        if not self.only_requests:
            limits |= {"tokens": budget.tokens, "usd": budget.usd and budget.usd * _NANO}
        return {measure: max(1, round(limit)) for measure, limit in limits.items() if limit}

    def counts(self, measure: str) -> bool:
        """Another budget of its name may limit what this one does not."""
        return self.is_shared or measure in self.limits


WindowOf = Callable[[bool, str], Window]
"""Gives the window of a scope: one that all queues share, or else the queue's own."""


def accounts_of(flow: Flow, tenant: str | None) -> list[Account]:
    accounts = [Account(flow.budget)] if flow.budget else []
    if tenant is not None and flow.tenants and flow.tenants.budget:
        accounts.append(Account(flow.tenants.budget, tenant))
    return accounts


def budgets_in(flow: Flow) -> list[Budget]:
    return [account.budget for account in accounts_of(flow, "any tenant")]


def summary_of(flow: Flow) -> str:
    """Differs for two flows that might not hold back the same runs."""
    accounts = accounts_of(flow, "")
    return json.dumps([(a.tenant, a.budget.name, a.budget.per, a.limits) for a in accounts])


def amounts_of(usage: Usage) -> Amounts:
    tokens = usage.input_tokens + usage.output_tokens
    return {"tokens": tokens, "usd": round((usage.usd or 0) * _NANO)}


def charge(window_of: WindowOf, accounts: Sequence[Account], amounts: Amounts, now: float) -> None:
    for account in accounts:
        for measure in filter(account.counts, amounts):
            _window(window_of, account, measure).add(amounts[measure], now, account.budget.per)


def seconds_to_wait(window_of: WindowOf, accounts: Sequence[Account], now: float) -> float:
    """Until every account has something left: 0 if it has now."""
    times = [
        _window(window_of, account, measure).free_at(limit, account.budget.per)
        for account in accounts
        for measure, limit in account.limits.items()
    ]
    return max([now, *times]) - now


def admit_request(window_of: WindowOf, accounts: Sequence[Account], now: float) -> float:
    """Count a request and give 0, or give the seconds until it is worth asking again."""
    if not (seconds := seconds_to_wait(window_of, accounts, now)):
        charge(window_of, accounts, ONE_REQUEST, now)
    return seconds


def spending_of(name: str | None, used: Callable[[bool, str], int]) -> Spending:
    """``used`` takes what a ``WindowOf`` does."""
    tokens, usd, requests = (
        used(name is not None, _scope(measure, name, None))
        for measure in ("tokens", "usd", "requests")
    )
    return Spending(tokens, usd / _NANO, requests)


_shared = trio.lowlevel.RunVar[Windows | None]("windows of named budgets", None)


def windows_of_process() -> Windows:
    """Those of named budgets, on Trio's clock."""
    if (windows := _shared.get()) is None:
        _shared.set(windows := Windows())
    return windows


def _window(window_of: WindowOf, account: Account, measure: str) -> Window:
    return window_of(account.is_shared, _scope(measure, account.budget.name, account.tenant))


def _scope(measure: str, name: str | None, tenant: str | None) -> str:
    return scope_of(measure, tenant) if name is None else json.dumps([measure, name, tenant])
