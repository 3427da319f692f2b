"""Who the callers are, and how the upstream tells them apart."""

import json
from base64 import urlsafe_b64encode

SECRET = "secret-"
"""Every credential has this in it."""

WITH_TOKENS, WITH_JWTS, BEHIND_A_GATEWAY = ("alice", "bob"), ("jane", "joe"), ("fay", "fred")
NAMES = ("nobody", *WITH_TOKENS, *WITH_JWTS, *BEHIND_A_GATEWAY)

OVERLAP_SECONDS = 1
"""How long a token still works once it has been replaced."""


class User:
    def __init__(self, world, name):
        self.name = name
        self.headers = {"x-forwarded-user": name} if name in BEHIND_A_GATEWAY else {}
        self.refreshes = []
        self._world = world
        if name in WITH_TOKENS + WITH_JWTS:
            self._issue_token()

    def __repr__(self):
        return self.name

    def expire_token(self):
        self._world.upstream.users[self.headers["authorization"]] = None

    def refresh_token(self):
        self.refreshes.append(self._world.clock.now)
        self._world.clock.later(OVERLAP_SECONDS, self._world.upstream.users.pop, self.headers["authorization"])
        self._issue_token()

    def _issue_token(self):
        token = f"{SECRET}{self.name}-{len(self.refreshes)}"
        if self.name in WITH_JWTS:
            claims = {"iss": "https://issuer.invalid", "sub": self.name, "client_id": "lab", "jti": len(self.refreshes)}
            parts = [urlsafe_b64encode(json.dumps(each).encode()).decode() for each in ({"alg": "RS256"}, claims)]
            token = ".".join([*parts, token]).replace("=", "")
        self.headers = {"authorization": f"Bearer {token}"}
        self._world.upstream.users[f"Bearer {token}"] = self.name
