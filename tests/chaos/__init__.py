"""Real proxies on a real Redis, under kills, pauses and outages. Run it with `python -m tests.chaos`."""
