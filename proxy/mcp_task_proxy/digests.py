"""Keyed hashes, with which the proxy recognises a credential or a call's arguments without storing them."""

from hashlib import blake2b

import msgspec

# The parts are encoded as a JSON list, and not simply joined, so that ("ab", "c") and ("a", "bc") differ.
_spell = msgspec.json.Encoder().encode


def digest(key: bytes, *parts: str) -> str:
    return blake2b(_spell(parts), key=key, digest_size=16).hexdigest()
