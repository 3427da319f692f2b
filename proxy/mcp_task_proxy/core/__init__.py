"""Every decision about a call, as pure functions: no I/O and no clock.

    call     One request sent upstream, and all that follows from it. It runs at most once.
    ticket   One client request waiting on a call. A repeat that joins is a second ticket.
    stream   One HTTP response serving a ticket. Streams come and go; a ticket gets one answer.
    outcome  How the call ended.

`record` is a call's state, and `events` is what can happen to it. Each other module answers one question:

    call       What does this event do to the call?
    resending  May its request go out, or go out again?
    endings    What does this answer, or this failure, say of its outcome?
    polling    When is its task polled, and what does a poll that fails mean?
    locks      Which call may use this board, and when?
    merge      What do two replicas' copies of it add up to?
    duties     What should this replica do for the call next?
    response   What should this response do next?
    stream     When does any stream need a keepalive, and when must it end?
    deadlines  Which time limits apply to a response?
    delivery   Did a large answer arrive?
    shortening What stands in for a result that cannot get through?
    admission  May this request become a call, and must it be recorded first?
    operation  Which calls are identical, and what do they lock?
    rejoin     Is this request a repeat?
    keys       Which calls does a request join, even after their delivery?
    cancels    Is this a cancel, or only a timeout?
    access     Is this the same caller?
    clients    What can this client do?
    answers    What is a client told?
"""
