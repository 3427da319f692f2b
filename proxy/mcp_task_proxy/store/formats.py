"""What both stores agree on: the format's number, and what counts as large."""

from mcp_task_proxy.errors import UpgradeBlocked

# Format 2 adds the log of changes, and keeps an entry's version where format 1 kept its owner.
FORMAT = 2
LARGE_VALUE_BYTES = 256 * 1024
CHANGES_KEPT = 30_000
KEYS_PER_PAGE = 500


def older_proxy_running(location: str) -> UpgradeBlocked:
    return UpgradeBlocked(
        f"A proxy of an older release is running on the store {location}, and the two cannot share it."
        " Stop the older proxies: this one then upgrades the store, and takes over their calls"
    )


def not_upgraded(location: str) -> UpgradeBlocked:
    return UpgradeBlocked(
        f"The store {location} has an older format, which this release only reads."
        " Stop the older proxies, and start `serve` of this release to upgrade it"
    )
