"""Works out a tool call's `Operation`: digests by which to recognize a retry, and the boards to lock.

Both depend on the default values in the tool's input schema, since a client may leave those arguments out.
"""

from cachetools import LRUCache
from msgspec.structs import replace

from mcp_task_proxy.core import operation, rejoin
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.locks import boards
from mcp_task_proxy.core.locks.wording import NO_TOOL_LIST
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.errors import Refused
from mcp_task_proxy.offload import offload
from mcp_task_proxy.runtime.submission import Submission
from mcp_task_proxy.translate.defaults import NO_DEFAULTS, Defaults
from mcp_task_proxy.wire.headers import QUERY

_MOST_TOOLS = 10_000
_NO_LIST_FOR_KEY = "its key needs the defaults of the tool's arguments, and the upstream has not listed its tools"


class Describer:
    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._defaults: LRUCache[tuple[str, str], Defaults] = LRUCache(_MOST_TOOLS)
        """Each tool's argument defaults, from the latest list of tools that any caller got.

        They are used when the present caller's own list is not available.
        """

    async def describe(self, submission: Submission, *, has_key: bool = False) -> tuple[Operation, Refused | None]:
        """Return the call's `Operation` (the digests of its arguments, and the boards to lock), and any refusal.

        The call is refused if its lock or idempotency key depends on argument defaults that are not known. The refusal
        is returned and not raised, because the request may still be a retry of a call with the very same arguments, and
        can then share its result. Raises the upstream's 401.
        """
        driver, outgoing, caller, name, policy = submission
        if outgoing.takes_tasks and not (has_key or policy.takes_lock or policy.show_arguments):
            return Operation(), None
        upstream, size, arguments = driver.upstream, outgoing.request.size, outgoing.request.params.get("arguments")
        lock_needs_defaults = bool(policy.lock) and await offload(size, boards.depends_on_defaults, arguments, policy)
        known = await self._defaults_of(submission, are_needed=lock_needs_defaults or has_key)
        refusal = None
        if known is None:
            known, refusal = NO_DEFAULTS, Refused(NO_TOOL_LIST if lock_needs_defaults else _NO_LIST_FOR_KEY)
        query = operation.effective_query(caller.headers[QUERY], upstream.route.url) if QUERY in caller.headers else ""
        return await offload(size, operation.describe, upstream.id, name, query, arguments, known, policy), refusal

    async def format_1_tags(self, submission: Submission, secret: bytes) -> tuple[str, ...]:
        """The digests under which an older release (store format 1) would have indexed this request's call."""
        driver, outgoing, caller, name, _ = submission
        known = self._defaults.get((driver.upstream.id, name), NO_DEFAULTS)
        size, arguments = outgoing.request.size, outgoing.request.params.get("arguments")
        signatures = await offload(
            size, operation.format_1_signatures, secret, driver.upstream.id, name, arguments, known
        )
        return rejoin.tags(signatures, caller) + rejoin.tags(signatures, replace(caller, subject=""))

    async def _defaults_of(self, submission: Submission, *, are_needed: bool) -> Defaults | None:
        """Return the default values of the tool's arguments, from the upstream's list of tools or from the cache.

        The upstream may be slow to send its list. If a lock or an idempotency key depends on the defaults
        (`are_needed`), wait a little longer, and return None if the list still does not come. Otherwise assume none.
        """
        driver, outgoing, caller, name, _ = submission
        if not caller.may_call(name):
            return NO_DEFAULTS
        key = driver.upstream.id, name
        traits = await driver.traits(name, caller, outgoing)
        if not traits and are_needed and key not in self._defaults:
            patience = rejoin.longest_wait(self._deadlines, has_peers=False)
            if not (traits := await driver.traits(name, caller, outgoing, patience=patience)):
                return None
        if traits and (traits.defaults or are_needed or key in self._defaults):
            self._defaults[key] = traits.defaults
        return traits.defaults if traits else self._defaults.get(key, NO_DEFAULTS)
