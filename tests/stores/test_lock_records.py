"""Holds, as they are read back from a store."""

from mcp_task_proxy.core.locks.claims import Hold
from mcp_task_proxy.core.record import Board
from mcp_task_proxy.runtime import lock_records


def test_a_hold_that_is_lifted_while_it_is_being_read_is_no_error(caplog):
    hold = Hold("1", "lab", "lab", "http://lab/mcp", Board("key"), "loose cable", "operator", since=0)
    assert lock_records.read(lock_records.hold_entry(hold)) == hold
    assert lock_records.read(lock_records.hold_entry(hold, lifted=True)) is None
    assert caplog.records == []
