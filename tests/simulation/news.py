"""How soon one process can know what another knows, given the troubles between them."""

from math import inf

from tests.simulation.store import SLOW_SECONDS, TIMEOUT_SECONDS
from tests.simulation.troubles import Fault

_RETRY_SECONDS = 1.5
_FEED_SECONDS = 0.25
_OUT_OF_REACH = (Fault.PAUSED, Fault.CUT_OFF, Fault.STORE_DOWN)
_ROUND_TRIPS = 3
"""A write may wait for the one before it, and then meet a conflict."""


def stored_at(process, since):
    """By when the store has what a process knew at `since`."""
    return _first_chance(process, since, (*_OUT_OF_REACH, Fault.STORE_FULL, Fault.STORE_UNSURE, Fault.STORE_EMPTIED))


def known_at(target, source, since):
    """By when `target` can have what `source` knew at `since`. Whoever knows it writes it back to an emptied store."""
    world, stored, knowers = source.world, stored_at(source, since), {source}
    for emptying in world.troubles.between(since, inf, [Fault.STORE_EMPTIED]):
        knowers |= {each for each in world.processes if _read_at(each, stored) + _RETRY_SECONDS < emptying.start}
        if target in knowers:
            break
        stored = min(stored_at(each, emptying.start) for each in knowers)
    return since if target is source else _read_at(target, stored)


def _read_at(process, since):
    return _first_chance(process, max(since, process.started_at), _OUT_OF_REACH, within=_FEED_SECONDS)


def _first_chance(process, since, faults, within=0):
    """A trouble that begins `within` seconds may still come first."""
    world = process.world
    for trouble in world.troubles.between(since - TIMEOUT_SECONDS - _RETRY_SECONDS, inf, faults, process):
        if trouble.start <= since + within + _exchange_seconds(world, since):
            since = max(since, trouble.end + _RETRY_SECONDS + TIMEOUT_SECONDS * (trouble.fault is Fault.CUT_OFF))
    done = since + _exchange_seconds(world, since)
    return done if done < process.gone_at else inf


def _exchange_seconds(world, at):
    is_slow = world.troubles.between(at - 1, at + 1, [Fault.STORE_SLOW])
    return 2 * _ROUND_TRIPS * ((SLOW_SECONDS if is_slow else world.database.latency) + 0.002)
