"""The store's format number, and the sizes that both stores use.

A release refuses a store of a newer format, and upgrades an older one once no older proxy is running on it.

    1   Entries and their tags.
    2   Adds the log of changes. An entry's version is kept where format 1 kept its owner.
    3   Call records have phases and fields that a process of format 2 would misread.

A change to SQLite's tables is a step in `sqlite_file.MIGRATIONS`, and a change to Redis's keys is a step in
`redis_scripts.HEARTBEAT`. Records are not rewritten by the upgrade: `runtime.records.read_call` reads every format.
"""

from mcp_task_proxy.errors import UpgradeBlocked

FORMAT = 3
LARGE_VALUE_BYTES = 256 * 1024
CHANGES_KEPT = 30_000
KEYS_PER_PAGE = 500


def older_proxy_running(location: str) -> UpgradeBlocked:
    return UpgradeBlocked(
        f"A proxy of an older release is running on the store {location}, and the two cannot share it."
        " Stop the older proxies: this one then upgrades the store, and takes over their calls"
    )


def newer_format(location: str, stored_format: int) -> str:
    return (
        f"The store {location} has format {stored_format}, newer than this version's {FORMAT}."
        " Run the release that upgraded it, or set store_url to another store"
    )


def not_upgraded(location: str) -> UpgradeBlocked:
    return UpgradeBlocked(
        f"The store {location} has an older format, which this release only reads."
        " Stop the older proxies, and start `serve` of this release to upgrade it"
    )
