"""Which call may use a board, and when.

A *board* is whatever the values of a call's `lock` arguments name. Every replica has a copy of each record that
concerns a board, and works out from those alone who has it. No separate lock is stored, so none can be lost or stale.

    boards   Which boards does this request name, and which upstreams share them?
    claims   What does this record want of its boards?
    table    Who has this board, and who waits for it?
    turns    May this call go now?
    wording  What is a caller told when it must wait, or is refused?

Order in a queue goes by time of arrival, which is only as exact as the replicas' clocks. Safety does not depend on
the clocks: a replica stores that a call is being sent, then reads what the other replicas have stored, and sends the
call only if no other call has its boards. Of two calls that race, at least one sees the other.
"""
