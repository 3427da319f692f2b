"""The one table of what each protocol revision can do."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Revision:
    name: str
    modern: bool = False
    """The revision has no `initialize`. Each request names its version, and a server asks for input in a result."""
    resumes: bool = False
    """Its clients accept an event with an id and no data, and reconnect if a stream ends before its answer."""
    omits_unknown_id: bool = False
    """If a request's id cannot be read, the error response leaves `id` out. Older revisions send `null`."""
    batches: bool = False
    audio: bool = False
    structured_output: bool = False
    """The revision has `structuredContent`, `outputSchema` and `resource_link` blocks."""
    elicitation: bool = False
    rich_input: bool = False
    """The revision has URL elicitation, multi-select, titled enums, and sampling with tools or several blocks."""


_2024_11 = Revision("2024-11-05")
_2025_03 = replace(_2024_11, name="2025-03-26", batches=True, audio=True)
_2025_06 = replace(_2025_03, name="2025-06-18", batches=False, structured_output=True, elicitation=True)
LATEST_LEGACY = replace(_2025_06, name="2025-11-25", resumes=True, omits_unknown_id=True, rich_input=True)
MODERN = replace(LATEST_LEGACY, name="2026-07-28", modern=True)

LEGACY = {revision.name: revision for revision in (_2024_11, _2025_03, _2025_06, LATEST_LEGACY)}
REVISIONS = LEGACY | {MODERN.name: MODERN}
