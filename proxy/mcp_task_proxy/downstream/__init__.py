"""Talking to clients, over HTTP."""
