"""Carries out the decisions that `core` makes, with the I/O and the timers that they need.

`service` is the entry point. `admission` starts a call for a request, or finds the earlier call that it repeats.
`lock_keeper` gives calls their turn at a board. `repository` keeps the calls, in memory and in the store, and
`replicas` tracks the other processes that share the store. `supervisor` runs a call's `sender`, its `poller` and its
timers. These modules change a call only by applying an event to it, and each of the `observers` sees those events.
"""
