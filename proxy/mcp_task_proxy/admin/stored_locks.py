"""Lets an operator's command list and change the locks of all the proxies that share a store, directly in the store."""

import asyncio
from collections.abc import Iterable, Sequence
from time import time
from typing import NamedTuple

from mcp_task_proxy.admin.lock_summary import ID_PREFIX, Locks, LockSummary, Target
from mcp_task_proxy.admin.stored_calls import operator_name
from mcp_task_proxy.admin.wording import how_it_runs
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.locks.boards import key_of, scope_of
from mcp_task_proxy.core.locks.claims import Claim, Hold, Kind
from mcp_task_proxy.core.record import Board, Call
from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.observers.audit import record_operator_action
from mcp_task_proxy.runtime import lock_records, records
from mcp_task_proxy.settings import Route, Settings
from mcp_task_proxy.store import Store

_LONGEST_REASON = 300
_LONGEST_VALUE = 254


class Change(NamedTuple):
    lock: LockSummary
    """The state of the board's lock after the operator's `hold` or `release`."""
    message: str
    done: bool


class StoredLocks:
    """Lets an operator list boards (the devices that calls lock), take them out of service, and free them.

    `via` names the command or page in use, for the audit file. In the methods, `upstream` is the name of an upstream or
    of a `lock_group`, and each of `values` is a board's id or the argument value by which calls name the board. Bad
    input raises `Refused`.
    """

    def __init__(self, store: Store, settings: Settings, via: str) -> None:
        self._store, self._settings, self._via = store, settings, via
        self._routes = settings.routes()

    async def all(self) -> list[LockSummary]:
        locks = await self._read()
        claimed = (lock for lock in map(locks.summary, locks.targets()) if lock.state != "free" or lock.waiting)
        return sorted(claimed, key=lambda lock: (lock.upstream, len(lock.name), lock.name))

    async def hold(self, values: Sequence[str], reason: str, upstream: str | None = None) -> list[Change]:
        """Take the boards that `values` name out of service, so that no call can lock them. Running calls go on."""
        if not 0 < len(reason := reason.strip()) <= _LONGEST_REASON or not reason.isprintable():
            raise Refused(f"The reason should be one line of 1 to {_LONGEST_REASON} characters. Callers are told it.")
        locks, route, changes = await self._read(), self._route_with_lock(upstream), []
        for target in self._targets(locks, scope_of(route.id, route.lock_group), values):
            hold = Hold(
                id=digest(b"hold", target.scope, target.board.key),
                upstream=route.id,
                route=route.name,
                url=route.safe_url,
                group=route.lock_group,
                board=target.board,
                reason=reason,
                operator=operator_name(),
                since=time(),
            )
            await self._store.write([lock_records.hold_entry(hold)])
            locks = await self._read()
            await self._audit(hold, "hold", lock=locks.summary(target).name, reason=reason)
            running = [each.call for each in locks.claims_on(target) if each.kind is Kind.IN_USE]
            still = f" {_runs_on_it(running[0])}." if running else ""
            changes.append(Change(locks.summary(target), f"It is out of service.{still}", done=True))
        return changes

    async def release(self, values: Sequence[str], upstream: str | None = None, *, force: bool = False) -> list[Change]:
        """Free the boards that `values` name, if out of service, reserved, or locked by a call whose fate is unknown.

        With `force`, also free a board whose call is known to be still running.
        """
        locks = await self._read()
        targets = self._targets(locks, self._scope_to_release(locks, upstream), values)
        return [await self._release(locks, target, force=force) for target in targets]

    async def _release(self, locks: Locks, target: Target, *, force: bool) -> Change:
        before, claims = locks.summary(target), locks.claims_on(target)
        running = [] if force else [claim for claim in claims if locks.is_followed(claim)]
        freed = [claim for claim in claims if not running or claim.kind is Kind.OUT_OF_SERVICE]
        for claim in freed:
            await self._free(claim, target.board)
            await self._audit(claim.record, "release", lock=before.name, forced=locks.is_followed(claim))
        if running:
            words = f"{_runs_on_it(running[0].call)}, so its lock stays."
            remedy = "Wait, cancel the call, or use --force if you have seen that the operation has stopped."
            words = f"It is back in service. {words}" if freed else f"{words} {remedy}"
        elif any(claim.kind in (Kind.IN_USE, Kind.IN_DOUBT) for claim in freed):
            words = (
                "It is released, so the next call can start. That does not stop the earlier call's operation. "
                "To run the same call again, send a new idempotency key, or a repeat may get the earlier one's outcome."
            )
        else:
            words = "It is released." if freed else "It is not locked, so there was nothing to release."
        after = await self._read()
        after.scope_names |= locks.scope_names
        return Change(after.summary(target), words, done=bool(freed))

    async def _free(self, claim: Claim, board: Board) -> None:
        if isinstance(claim.record, Hold):
            await self._store.write([lock_records.hold_entry(claim.record, lifted=True)])
        else:
            await records.apply_in_store(self._store, claim.record.id, on.Released(board.key), self._settings)

    async def _read(self) -> Locks:
        found = [record for entry in await lock_records.read_all(self._store) if (record := lock_records.read(entry))]
        return Locks(found, self._routes, await self._store.alive())

    async def _audit(self, record: Call | Hold, action: str, **facts: object) -> None:
        if path := self._settings.audit_file:
            await asyncio.to_thread(record_operator_action, path, record, action, operator_name(), self._via, facts)

    def _route_with_lock(self, upstream: str | None) -> Route:
        routes = {route.lock_group or route.name: route for route in self._routes if route.has_lock}
        if not routes:
            raise Refused("No upstream has a lock in these settings. Give the --config that the proxy runs with.")
        return routes[_chosen(routes, self._group_or_name(upstream))]

    def _scope_to_release(self, locks: Locks, upstream: str | None) -> str:
        """The id of the scope named `upstream`. A scope is an upstream, or a group of upstreams that share locks.

        `upstream` may be None if only one scope has locks, either in the settings or left in the store.
        """
        scopes = {scope_of(route.id, route.lock_group) for route in self._routes if route.has_lock}
        by_name = {locks.scope_names[scope]: scope for scope in (*scopes, *(each.scope for each in locks.targets()))}
        if not by_name:
            raise Refused("Nothing is locked in this store.")
        return by_name[_chosen(by_name, self._group_or_name(upstream))]

    def _group_or_name(self, upstream: str | None) -> str | None:
        return next((route.lock_group for route in self._routes if route.name == upstream), "") or upstream

    def _targets(self, locks: Locks, scope: str, values: Sequence[str]) -> list[Target]:
        if not all(0 < len(value.strip()) <= _LONGEST_VALUE and value.isprintable() for value in values) or not values:
            raise Refused(f"A value should be one line of 1 to {_LONGEST_VALUE} characters.")
        if all(value.startswith(ID_PREFIX) for value in values):
            listed = {target.id: target for target in locks.targets() if target.scope == scope}
            if missing := [value for value in values if value not in listed]:
                raise Refused(f"No lock has the id {missing[0]} now.")
            return [listed[value] for value in values]
        routes = (route for route in self._routes if scope_of(route.id, route.lock_group) == scope)
        policies = [policy for route in routes for policy in (route.default_policy, *route.tool_policies.values())]
        lengths = {len(names) for policy in policies for names in (policy.lock, policy.lock_value) if names} or {1}
        if len(values) not in lengths and 1 not in lengths:
            names = next(policy.lock or policy.lock_value for policy in policies if policy.takes_lock)
            raise Refused(f"A lock here has {len(names)} values, in this order: {', '.join(names)}.")
        each_board = [tuple(values)] if len(values) in lengths else [(value,) for value in values]
        return [Target(scope, Board(key_of(each), each)) for each in each_board]


def _runs_on_it(call: Call) -> str:
    return f"The call {call.id} {how_it_runs(are_polls_failing=bool(call.failing_since))} on it"


def _chosen(names: Iterable[str], upstream: str | None) -> str:
    choices = sorted(names)
    if upstream in choices or (upstream is None and len(choices) == 1):
        return upstream or choices[0]
    problem = f"No upstream named {upstream} has locks" if upstream else "Several upstreams have locks"
    raise Refused(f"{problem}. Choose with --upstream: {', '.join(choices)}.")
