"""How often each edge may excuse a breach. An edge that grows wider, or a fault that hides behind one, shows here."""

from typing import NamedTuple


class Ceiling(NamedTuple):
    per_1000: float
    """Of a search's operations: about twice what long searches have measured."""
    spare: int
    """Allowed besides, because one trouble can strike many of a world's agents at once."""

    def allows(self, operations):
        return int(self.spare + self.per_1000 * operations / 1000)


RARE = Ceiling(0.5, 15)
"""The ceiling of every edge that is not listed."""

CEILINGS = {
    "the_answer_was_lost_on_the_wire": Ceiling(25, 15),
    "the_first_request_still_looked_attached": Ceiling(35, 15),
    "the_news_of_a_timeout_was_held_up": Ceiling(8, 40),
    "the_client_had_silently_given_up": Ceiling(3, 40),
    "the_caller_has_a_new_opaque_token_and_a_new_session": Ceiling(3, 20),
    "the_first_call_could_not_be_known_yet": Ceiling(15, 100),
    "the_delivery_was_not_stored_yet": Ceiling(3, 15),
    "the_upstream_gave_no_answer_to_the_call": Ceiling(50, 200),
    "the_upstream_forgot_the_task": Ceiling(5, 25),
    "its_process_stopped_before_there_was_a_task": Ceiling(20, 150),
    "its_process_stopped_before_the_store_had_the_task": Ceiling(4, 100),
    "its_process_was_silent_for_a_lease_before_the_store_had_the_task": Ceiling(3, 50),
    "a_legacy_upstreams_session_died_with_the_process": Ceiling(3, 50),
    "a_joiner_cancelled_while_the_first_caller_was_away": Ceiling(1.5, 10),
    "the_upstream_cannot_vouch_for_a_new_token": Ceiling(2, 15),
}


def excesses(excused, operations):
    """A sentence for each edge that was used more often than its ceiling allows."""
    return [
        f"{promise}: {edge} excused {count}, and its ceiling is {allowed}"
        for (promise, edge), count in excused.items()
        if count > (allowed := CEILINGS.get(edge, RARE).allows(operations))
    ]
