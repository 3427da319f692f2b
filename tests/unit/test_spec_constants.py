"""What the proxy spells out for itself agrees with the official types."""

from typing import get_args

import mcp_types
from mcp_types import jsonrpc, methods

from mcp_task_proxy import spec


def test_each_constant_has_its_official_value():
    official = vars(mcp_types) | vars(jsonrpc) | vars(methods) | {"LOG_LEVELS": get_args(mcp_types.LoggingLevel)}
    own = {name: value for name, value in vars(spec).items() if name.isupper()}
    assert own == {name: official[name] for name in own}
