"""What the proxy spells out for itself agrees with the official types."""

from mcp_types import methods

from mcp_task_proxy.translate import results


def test_the_cacheable_methods():
    assert results.CACHEABLE_METHODS == methods.CACHEABLE_METHODS
