"""Measures the real `mcp-task-proxy serve` over loopback, and checks every answer. Needs Linux.

    python -m bench           cost, scale and hard cases, against their targets; `--help` lists the parts
    python -m bench.soak      ten minutes of mixed traffic and faults, then `restart`
    python -m bench.restart   SIGTERM and a restart under ten thousand held calls

The load (`client`, on `connection`) and the `upstream` share the machine with the proxy, so both are bare
asyncio protocols. Every call has a key of its own, by which the upstream counts how often it ran.
"""
