"""The settings and their checks. The module `config` reads them from a file, variables and flags."""

from mcp_task_proxy.settings.jobs import JobSettings, Selector
from mcp_task_proxy.settings.models import (
    DEFAULT_ROUTE,
    CallerSettings,
    ClientSettings,
    Policy,
    Route,
    Settings,
    UpstreamSettings,
)
from mcp_task_proxy.settings.values import SQLITE, HeaderName, HeaderValue, fold, read_header

__all__ = [
    "DEFAULT_ROUTE",
    "SQLITE",
    "CallerSettings",
    "ClientSettings",
    "HeaderName",
    "HeaderValue",
    "JobSettings",
    "Policy",
    "Route",
    "Selector",
    "Settings",
    "UpstreamSettings",
    "fold",
    "read_header",
]
