"""What `check` needs to know of a tool that a server lists."""

from typing import NamedTuple

from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.defaults import resolved
from mcp_task_proxy.translate.tools import TaskSupport, required_arguments
from mcp_task_proxy.wire.values import Object, boolean, member, members, text

_MOST_NAMES = 100


class Tool(NamedTuple):
    definition: Object

    @property
    def name(self) -> str:
        return text(self.definition.get("name")) or ""

    @property
    def description(self) -> str:
        return text(self.definition.get("description")) or ""

    @property
    def required_arguments(self) -> tuple[str, ...]:
        return required_arguments(self.definition.get("inputSchema"))

    @property
    def is_read_only(self) -> bool:
        return bool(boolean(member(self.definition.get("annotations"), "readOnlyHint")))

    @property
    def has_legacy_tasks(self) -> bool:
        return legacy_tasks.traits(self.definition).task_support is not TaskSupport.FORBIDDEN

    def takes(self, path: str) -> bool:
        """Whether the tool has this argument. A dotted path such as `a.b` names a nested one, even inside a list."""
        root = schema = members(self.definition.get("inputSchema"))
        if path in members(root.get("properties")):
            return True
        for name in path.split("."):
            properties = members(schema.get("properties"))
            if not properties and schema is not root:
                return text(schema.get("type")) in ("object", None)  # a free-form object may have any member
            if name not in properties:
                return False
            schema = resolved(properties[name], root)
            if "items" in schema:
                schema = resolved(schema["items"], root)
        return True


def name_list(tools: list[Tool]) -> str:
    """The tools' names for a sentence, cut short if there are many."""
    names = ", ".join(tool.name for tool in tools[:_MOST_NAMES])
    return f"{names} and {len(tools) - _MOST_NAMES} more" if len(tools) > _MOST_NAMES else names
