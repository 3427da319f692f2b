"""What carries out the core's decisions.

`service` is the way in, and `admission` makes a call of a request or finds the one that it repeats.
`lock_keeper` gives calls their turn at a board. `repository` keeps the calls, in memory and in the store, and
`replicas` tracks the other processes that share the store. `supervisor` runs a call's `sender`, its `poller` and its
timers. These modules change a call only by applying an event to it, and each of the `observers` sees those events.
"""
