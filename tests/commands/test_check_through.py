"""`mcp-task-proxy check --through` measures real gateways, and calls no tool."""

import re
import select
import time

import pytest

from mcp_task_proxy import limits
from tests.matrix.gateways import Caddy
from tests.support import PROXY_COMMAND, free_port, wait_until
from tests.support.calls import resume, start_flash
from tests.support.gateway import Gateway
from tests.support.processes import Nginx, Process

from .test_check import assert_says


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", 4 * limits.MIB)


def figure(report, name):
    return float(re.search(rf"{name}(?::| =) ([\d.]+)", report.text)[1])


def start_nginx_with(launch, proxy, directives, read_timeout=60):
    class Configured(Nginx):
        def spawn(self):
            config = self.folder / "nginx.conf"
            config.write_text(config.read_text().replace("proxy_http_version", f"{directives} proxy_http_version"))
            return super().spawn()

    return launch(Configured, proxy, read_timeout).wait_until_ready()


def test_caddys_write_timeout_is_found_and_then_fits(check, upstream, proxy, launch):
    caddy = launch(Caddy, proxy, 4).wait_until_ready()
    report = check("--through", caddy.url)

    assert_says(report, 0, "note    gateway", "up to 330 s", "idle timeout: none", "buffering: no", "no limit below")
    assert 3 <= figure(report, "total timeout") == figure(report, "max_stream_seconds") <= 4
    proxy.settings["max_stream_seconds"] = 3
    proxy.restart()
    assert_says(check("--through", caddy.url), 0, "ok      gateway", "settings fit")
    assert upstream.executions == 0


def test_nginxs_idle_timeout_and_body_limit_are_found(check, proxy, start_nginx):
    report = check("--through", start_nginx(proxy, read_timeout=2).url, "--wait", "4")

    assert_says(report, 0, "total timeout: none within 4 s", "buffering: no", "largest request: about 1 MiB")
    assert 2 <= figure(report, "idle timeout") == 2 * figure(report, "keepalive_seconds") <= 3
    assert "max_stream_seconds" not in report.text


def test_a_gateway_that_buffers_is_found(check, proxy, launch):
    compressing = "proxy_ignore_headers X-Accel-Buffering; gzip on; gzip_types text/event-stream;"
    nginx = start_nginx_with(launch, proxy, f"{compressing} client_max_body_size 100k;")
    report = check("--through", nginx.url, "--wait", "3")

    assert_says(report, 0, "buffering: yes", "total timeout: none", "idle timeout: none", "about 100 KiB")


class ForgetfulGateway(Gateway):
    """Like a NAT, it forgets a connection that has been silent for 2 s, and tells neither side."""

    def _relay(self, client, backend):
        heard_at = time.monotonic()
        while True:
            source = select.select([client, backend], [], [])[0][0]
            if not (chunk := source.recv(65536)):
                return "closed"
            if source is backend and time.monotonic() > heard_at + 2:
                client.recv(1)  # stay open until the client gives up
                return "forgotten"
            (client if source is backend else backend).sendall(chunk)
            heard_at = time.monotonic()


def test_a_gateway_that_drops_a_silent_stream_with_no_sign_is_found(check, proxy, running):
    report = check("--through", running(ForgetfulGateway(proxy)).url, "--wait", "3")

    assert_says(report, 0, "total timeout: none", "idle timeout: under 3 s, with no sign")
    assert "settings fit" not in report.text


@pytest.mark.parametrize("checked_by", ["proxy", "upstream"])
def test_it_needs_the_same_token_as_a_call(check, start_upstream, start_proxy, checked_by):
    upstream = start_upstream(tokens={"hunter2": "alice"} if checked_by == "upstream" else None)
    proxy = start_proxy(upstream, auth_tokens=["hunter2"] if checked_by == "proxy" else None)

    assert_says(check("--through", proxy.url), 1, "(HTTP 401) refuses the request", "Send the token of a client")
    report = check("--through", proxy.url, "--wait", "2.5", "--header", "Authorization: Bearer hunter2")
    assert_says(report, 0, "ok      gateway", "total timeout: none within 2.5 s")
    assert "hunter2" not in report.text


def test_what_is_not_a_proxy_is_explained(check, upstream, proxy):
    assert_says(check("--through", upstream.url), 1, "is not the proxy's")
    assert_says(check("--through", proxy.origin), 1, "HTTP 404", "whole URL")
    assert_says(check("--through", f"http://127.0.0.1:{free_port()}/mcp"), 1, "connection refused")
    assert_says(check("--through", "mcp.example.com"), 1, "--through should be a URL")
    assert_says(check("--through", proxy.url, "--wait", "4000"), 1, "at most 3600")


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_proxy_that_stops_is_not_taken_for_a_timeout(upstream, spawn_proxy, launch, ending):
    proxy = spawn_proxy(upstream)
    check = launch(Process, [PROXY_COMMAND, "check", "--through", proxy.url])
    wait_until(lambda: "Watching" in check.log, "the streams to open", timeout=60)
    getattr(proxy, ending)()

    assert (check.wait(), "FAILED" in check.log, "timeout:" in check.log) == (1, True, False)


def test_probe_streams_are_bounded_in_number_and_length(client):
    def probe(seconds):
        return client.request("mcp-task-proxy/probe-gateway", {"seconds": seconds, "silent": True}).response

    assert probe(3601).status == 400
    assert [probe(60).status for _ in range(17)] == [200] * 16 + [429]


def test_the_log_of_a_cut_leads_to_the_measurement_and_guesses_no_figure(upstream, proxy, client, caplog):
    call, _ = start_flash(client, upstream)
    call.wait_for_event_id()
    call.cut()
    resume(call)

    [line] = [vars(record) for record in caplog.records if "resumed after a cut" in record.getMessage()]
    assert "check --through" in str(line)
    assert "max_stream_seconds =" not in str(line)
