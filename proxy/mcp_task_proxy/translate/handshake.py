"""Converts a legacy client's `initialize` to a modern server's `server/discover`, and back.

A modern client has no handshake. It repeats its version and capabilities in each request's `_meta`: the *envelope*.
"""

from mcp_task_proxy.spec import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    PROTOCOL_VERSION_META_KEY,
    SERVER_INFO_META_KEY,
)
from mcp_task_proxy.translate.revisions import LATEST_LEGACY, LEGACY, MODERN, Revision
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.values import Json, Object, boolean, is_object, members, text, without

_LIST_CHANGES = {
    "tools": "toolsListChanged",
    "prompts": "promptsListChanged",
    "resources": "resourcesListChanged",
}


def negotiate(initialize: Object) -> Revision:
    return LEGACY.get(text(initialize.get("protocolVersion")) or "", LATEST_LEGACY)


def envelope(capabilities: Json, client_info: Json = None) -> Object:
    """The `_meta` of a 2026-07-28 request: the version, the client's info, and its capabilities with Tasks added."""
    meta = {
        PROTOCOL_VERSION_META_KEY: MODERN.name,
        CLIENT_CAPABILITIES_META_KEY: tasks.with_tasks(capabilities),
    }
    return meta | ({CLIENT_INFO_META_KEY: client_info} if is_object(client_info) else {})


def client_capabilities(initialize: Object, revision: Revision) -> Object:
    """The capabilities in a legacy client's `initialize`, without those that the proxy could not honour."""
    # The tasks of 2025-11-25 are not those of the Tasks extension, so a modern server must not be offered them.
    declared = without(members(initialize.get("capabilities")), "tasks")
    unusable = {"roots": ["listChanged"]}
    if not revision.rich_input:
        unusable |= {"sampling": ["tools"], "elicitation": ["url"]}
    for name, parts in unusable.items():
        if is_object(declared.get(name)):
            declared[name] = without(members(declared[name]), *parts)
    return declared if revision.elicitation else without(declared, "elicitation")


def initialize_result(discovered: Object, revision: Revision, fallback_info: Object) -> Object:
    capabilities = without(members(discovered.get("capabilities")), "tasks")
    if extensions := without(members(capabilities.pop("extensions", None)), tasks.EXTENSION):
        capabilities["extensions"] = extensions
    meta = members(discovered.get("_meta"))
    server_info = meta.pop(SERVER_INFO_META_KEY, None)
    result = without(discovered, "supportedVersions", "resultType", "ttlMs", "cacheScope", "_meta")
    if text(result.get("instructions")) is None:
        result.pop("instructions", None)
    return result | {
        "protocolVersion": revision.name,
        "capabilities": capabilities,
        "serverInfo": server_info if is_object(server_info) else fallback_info,
        **({"_meta": meta} if meta else {}),
    }


def list_changes(discovered: Object) -> list[str]:
    """The `subscriptions/listen` filters that the server offers."""
    capabilities = members(discovered.get("capabilities"))
    return [flag for kind, flag in _LIST_CHANGES.items() if boolean(members(capabilities.get(kind)).get("listChanged"))]
