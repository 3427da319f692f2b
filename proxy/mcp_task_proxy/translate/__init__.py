"""Converts messages between the modern MCP revision and older ones. Nothing here does I/O.

The rest of the proxy speaks the modern revision only, and asks a `Revision` what a client can do
instead of comparing versions.
"""
