"""Where a promise does not hold. docs/reference/guarantees.md has a row for each edge.

An edge is a predicate that finds the cause of one breach in the history: this process, this token, this moment. That
something went wrong nearby is no cause. `ceilings` also bounds how often each edge may be used.
"""


def excuse(edges, *breach):
    """The name of the first of these edges that explains a breach, or "" if none does."""
    return next((edge.__name__ for edge in edges if edge(*breach)), "")
