"""The ways in which a request can end with no answer from the server. Each says whether the request may have run."""


class NotStarted(Exception):
    """The request did not run."""


class SessionForgotten(NotStarted):
    """The server refused the request because it has forgotten the session. It is safe to send on a new session."""


class InDoubt(Exception):
    """The request may have run, and may be running still."""


class Stopped(Exception):
    """The client cancelled the request, and it was never sent or the server says that it has stopped."""


class CancelUnconfirmed(InDoubt):
    """The client cancelled the request, and the server has not said that it stopped."""
