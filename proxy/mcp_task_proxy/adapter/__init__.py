"""`mcp-task-proxy adapt`: makes any MCP server look like a 2026-07-28 one that has the Tasks extension.

A request passes through this package's modules in this order:

    proxy ── http ── endpoint ── calls ── supervisor ── legacy or modern ── session ── stdio or remote ── server

The adapter is a process of its own, so that it keeps the server's pipe or connection while the proxy restarts.
To the proxy it is an ordinary upstream, and it shares none of the proxy's state.
"""
