"""Bundles a new request with its caller and its tool's settings, and builds a call's record from them."""

from secrets import token_hex
from typing import NamedTuple

from mcp_task_proxy.core.access import Caller, fingerprint
from mcp_task_proxy.core.locks import turns
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Call
from mcp_task_proxy.settings import Policy, Settings
from mcp_task_proxy.store.formats import FORMAT
from mcp_task_proxy.upstream.driver import Driver, Outgoing
from mcp_task_proxy.upstream.modern import ENVELOPE
from mcp_task_proxy.wire import headers
from mcp_task_proxy.wire.values import detached, text

_POLL_META = (*ENVELOPE, *headers.TRACE_CONTEXT)


class Submission(NamedTuple):
    driver: Driver
    outgoing: Outgoing
    caller: Caller
    name: str
    """The tool or prompt that the request names."""
    policy: Policy

    @classmethod
    def of(cls, driver: Driver, outgoing: Outgoing, caller: Caller) -> "Submission":
        name = text(outgoing.request.params.get("name")) or ""
        return cls(driver, outgoing, caller, name, driver.upstream.route.policy(name))

    def as_call(self, asked: Operation, settings: Settings, replica: str, now: float) -> Call:
        driver, outgoing, caller, name, policy = self
        request, route, sent = outgoing.request, driver.upstream.route, caller.headers
        meta = request.params.get("_meta")
        meta = meta if type(meta) is dict else request.meta
        call = Call(
            id=token_hex(8),
            upstream=driver.upstream.id,
            url=route.safe_url,
            method=request.method,
            name=name,
            started_at=now,
            format=FORMAT,
            route=route.name,
            driver=driver.name,
            signature=asked.signatures[0] if asked.signatures else "",
            arguments=asked.shown,
            lock=asked.lock,
            caller=caller.name,
            user=caller.user,
            needs_client=not sent.keys().isdisjoint((*settings.identity_headers, headers.QUERY, headers.SESSION)),
            envelope=detached({key: meta[key] for key in _POLL_META if key in meta}),
            trace={key: sent[key] for key in headers.TRACE_CONTEXT if key in sent},
            keep_on_cancel=request.method == TOOL_CALL and policy.on_cancel == "keep",
            poller=replica,
        )
        if request.method == TOOL_CALL and policy.takes_lock:
            call.locking = turns.terms(asked.boards.for_record(), policy, route.lock_group, caller, now)
        call.tenant = fingerprint(call, caller.tenant)
        return call
