"""The headers that the operator configured for an upstream, kept up to date with their files."""

import os
from logging import INFO, WARNING
from pathlib import Path

from mcp_task_proxy.logs import log
from mcp_task_proxy.settings import Route, read_header
from mcp_task_proxy.wire.headers import Headers, read_cookies, with_cookies


class OwnHeaders:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._values = dict(route.headers)
        self._versions: dict[str, tuple[int, ...] | None] = {}

    def over(self, given: Headers) -> Headers:
        """Return `given` with the configured headers added, replacing any of the same name.

        Cookies are merged by name instead, since a load balancer's cookie may be what routes a poll to the right
        server.
        """
        for name, path in self._route.header_files.items():
            if (version := _version(path)) != self._versions.get(name, ()):
                self._versions[name] = version
                self._read(name, path)
        headers = given | self._values
        if "cookie" in self._values and "cookie" in given:
            headers |= with_cookies({"cookie": given["cookie"]}, read_cookies(self._values["cookie"]))
        return headers

    def _read(self, name: str, path: Path) -> None:
        try:
            value = read_header(path)
        except ValueError as error:
            remedy = "the last value is sent until the file is mended"
            log(WARNING, "header file unusable", upstream=self._route.name, header=name, reason=error, remedy=remedy)
            return
        if value != self._values[name]:
            self._values[name] = value
            log(INFO, "header file changed", upstream=self._route.name, header=name)


def _version(path: Path) -> tuple[int, ...] | None:
    """A value that changes whenever the file does, or None if the file is missing.

    Symbolic links are followed, because Kubernetes updates a secret by switching a link.
    """
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
