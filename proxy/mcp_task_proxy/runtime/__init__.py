"""What carries out the core's decisions.

`service` is the way in. `repository` keeps the calls, in memory and in the store, and `replicas` says who else
does. `supervisor` runs a call's `sender`, its `poller` and its timers. Each of them changes a call only by
applying an event to it, and each of the `observers` sees those events.
"""
