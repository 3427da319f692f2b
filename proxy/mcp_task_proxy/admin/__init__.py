"""Lets an operator inspect and change calls and locks, using only the store. The CLI and the dashboard build on it."""
