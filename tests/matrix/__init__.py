"""Real clients, gateways and servers around the proxy, with every execution counted at the server."""
