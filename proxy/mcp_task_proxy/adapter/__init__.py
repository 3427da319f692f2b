"""`mcp-task-proxy adapt`: shows any MCP server as a modern one with the Tasks extension.

    proxy ── http ── endpoint ── calls ── supervisor ── legacy or modern ── session ── stdio or remote ── server

The adapter is a process of its own, so that it keeps the server's pipe or connection while the proxy restarts.
To the proxy it is an ordinary upstream, and it shares none of the proxy's state.
"""
