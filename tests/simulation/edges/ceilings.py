"""How often each edge may excuse a breach. An edge that grows wider, or a fault that hides behind one, shows here."""

from typing import NamedTuple


class Ceiling(NamedTuple):
    per_1000: float
    """Of a search's operations: about twice what searches have measured."""
    spare: int
    """Allowed besides, because one trouble can strike many of a world's agents at once."""

    def allows(self, operations):
        return int(self.spare + self.per_1000 * operations / 1000)


RARE = Ceiling(0.5, 15)
"""The ceiling of every edge that is not listed."""

CEILINGS = {
    "the_answer_was_lost_on_the_wire": Ceiling(20, 50),
    "the_first_request_still_looked_attached": Ceiling(22, 15),
    "the_news_of_a_timeout_was_held_up": Ceiling(4, 40),
    "the_client_had_silently_given_up": Ceiling(1, 30),
    "a_silent_client_gave_up_while_a_large_result_was_on_its_way": Ceiling(1, 15),
    "the_caller_has_a_new_opaque_token_and_a_new_session": Ceiling(3, 20),
    "the_first_call_could_not_be_known_yet": Ceiling(8, 100),
    "the_arguments_differ_and_a_process_had_never_got_the_schema": Ceiling(3, 80),
    "the_promise_was_true_when_it_was_made": Ceiling(2, 30),
    "the_delivery_was_not_stored_yet": Ceiling(2, 15),
    "the_upstream_gave_no_answer_to_the_call": Ceiling(90, 240),
    "the_upstream_forgot_the_task": Ceiling(3, 25),
    "its_process_stopped_before_there_was_a_task": Ceiling(14, 150),
    "its_process_stopped_before_the_store_had_the_task": Ceiling(2, 100),
    "its_process_was_silent_for_a_lease_before_the_store_had_the_task": Ceiling(1.5, 50),
    "a_legacy_upstreams_session_died_with_the_process": Ceiling(4, 50),
    "a_round_or_a_redirect_could_not_be_matched_to_its_call": Ceiling(2, 30),
    "a_joiner_cancelled_while_the_first_caller_was_away": Ceiling(2, 10),
    "the_board_was_taken": Ceiling(4, 40),
    "the_key_came_with_a_new_opaque_token_and_a_new_session": Ceiling(3, 20),
    "the_upstream_cannot_vouch_for_a_new_token": Ceiling(2.5, 15),
}


def excesses(excused, operations):
    """A sentence for each edge that was used more often than its ceiling allows."""
    return [
        f"{promise}: {edge} excused {count}, and its ceiling is {allowed}"
        for (promise, edge), count in excused.items()
        if count > (allowed := CEILINGS.get(edge, RARE).allows(operations))
    ]
