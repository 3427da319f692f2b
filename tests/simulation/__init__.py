"""The whole proxy in a simulated world, on a fake clock.

`search` draws the conditions, `agents` act in the `world`, and `promises` judges the history. The proxy is
seen only from outside: through its ASGI app, its upstream transport, its store and its log.
"""
