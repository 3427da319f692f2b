"""The files in deploy/ and the Dockerfile, as far as they can be run without a container engine."""

import re
import subprocess

import httpx
import pytest
import yaml

from tests.support import ROOT, child_environment, free_port, wait_until
from tests.support.containers import Container, Image, Stack, compose_services, instructions, loopback_addresses
from tests.support.environment import LOOPBACK
from tests.support.processes import HardwareServer
from tests.support.real_clients import START_SECONDS

SINGLE = ("compose.yaml",)
REPLICAS = ("compose.yaml", "compose.replicas.yaml")
NGINX_TIMEOUT = int(re.search(r"proxy_read_timeout (\d+)s", (ROOT / "deploy/nginx.conf").read_text())[1])
MIB = 1024 * 1024


@pytest.fixture
def compose(tmp_path, launch, running):
    return lambda files, **env: Stack(compose_services(*files, env=env), tmp_path, launch, running)


def gateway_for(stack, replicas):
    return stack.start_gateway([each.wait_until_ready().address for each in replicas], replicas[0].port)


def get(server, path, **options):
    return httpx.get(server.origin + path, trust_env=False, timeout=30, **options)


def ran_on(lab, board):
    return HardwareServer.operations(lab, board)


@pytest.mark.parametrize("files", [SINGLE, REPLICAS])
def test_compose_publishes_only_the_gateway_and_only_on_loopback(files):
    services = compose_services(*files)
    published = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])]
    assert published == [("gateway", "127.0.0.1")]


def test_an_adk_agent_gets_a_flash_that_outlasts_the_gateways_timeout(compose, start_client, board):
    stack = compose(SINGLE)
    lab, replicas = stack.start_lab(), stack.start_proxies()
    gateway = gateway_for(stack, replicas)
    health_check = stack.services["lab"]["healthcheck"]["test"][1:]
    lab.wait_until_ready()

    run = start_client("adk-2.17", gateway, "flash_firmware", {"board": board, "seconds": NGINX_TIMEOUT + 2})

    assert run.outcome().text == f"Flashed firmware.bin to {board}"
    assert ran_on(lab, board) == ["finished"]
    assert "timed out" not in gateway.log
    subprocess.run([word.replace("8000", str(lab.port)) for word in health_check], env=lab.env, check=True)


def test_an_adk_agent_gets_its_flash_from_three_replicas_when_the_one_holding_it_is_killed(
    compose, start_client, board
):
    stack = compose(REPLICAS)
    stack.start_redis()
    lab, replicas = stack.start_lab(), stack.start_proxies()
    gateway = gateway_for(stack, replicas)
    lab.wait_until_ready()
    assert len(replicas) == 3

    run = start_client("adk-2.7", gateway, "flash_firmware", {"board": board, "seconds": 5})
    (holder,) = wait_until(
        lambda: [each for each in replicas if "task created" in each.log], "the task", timeout=START_SECONDS
    )
    listing = [*holder.command[:1], "calls", "list"]
    assert "flash_firmware" in subprocess.check_output(listing, env=child_environment(holder.env), text=True)
    holder.kill()

    assert run.outcome().text == f"Flashed firmware.bin to {board}"
    assert ran_on(lab, board) == ["finished"]


def test_one_variable_swaps_in_another_server_and_the_gateway_keeps_the_proxys_guards(compose, upstream, connect):
    stack = compose(SINGLE, UPSTREAM_URL=upstream.url, MCP_TASK_PROXY_AUTH_TOKENS="sesame")
    gateway = gateway_for(stack, stack.start_proxies())
    client = connect(gateway, token="sesame", headers={"host": "gateway:8080"})
    upstream.tool("measure", lambda request: str(len(request.arguments["image"])))

    assert client.call("measure", {"image": "x" * (32 * MIB - 1000)}).text() == str(32 * MIB - 1000)
    assert get(gateway, "/mcp").status_code == 401
    assert "allowed_hosts" in get(gateway, "/mcp", headers={"host": "rebound.example"}).text
    assert [get(gateway, path).status_code for path in ("/readyz", "/metrics")] == [200, 404]


def test_the_gateway_passes_over_a_dead_replica_but_never_repeats_a_post_that_it_sent(compose, upstream):
    upstream.routes["/mcp"] = lambda request: request.drop()
    # Two live addresses, so that a repeat would have somewhere to go.
    gateway = compose(REPLICAS).start_gateway([LOOPBACK, LOOPBACK, *loopback_addresses(1)], upstream.port)

    for number in range(30):
        assert httpx.post(gateway.url, json={"id": number}, trust_env=False, timeout=30).status_code == 502

    assert [request.id for request in upstream.requests] == list(range(30))
    assert "Connection refused" in gateway.log


@pytest.mark.timeout(600)
def test_the_dockerfile_installs_a_pinned_proxy_that_serves_reports_health_and_stops_cleanly(
    tmp_path, launch, upstream, connect
):
    image, port = Image(tmp_path / "image", "proxy", install=True), free_port()
    programs = image.root / "opt/venv/bin"
    env = image.env | {"PATH": programs, "MCP_TASK_PROXY_HOST": LOOPBACK, "MCP_TASK_PROXY_PORT": port}

    def is_healthy():
        return subprocess.run(image.health_check, env=child_environment(env), capture_output=True).returncode == 0

    frozen = subprocess.check_output([programs / "pip", "freeze", "--exclude", "mcp-task-proxy"], text=True)
    installed = set(frozen.lower().replace("_", "-").split())
    assert installed <= set((ROOT / "constraints.txt").read_text().split())
    assert {"redis", "opentelemetry-sdk"} <= {pin.partition("==")[0] for pin in installed}
    assert int(image.steps["USER"]) > 0
    assert not is_healthy()

    env["MCP_TASK_PROXY_UPSTREAM_URL"] = upstream.url
    proxy = launch(Container, image.command(), LOOPBACK, port, env).wait_until_ready()
    call = connect(proxy).call("flash")
    call.wait_for_event_id()
    assert is_healthy()
    assert proxy.stop() == 0
    assert (image.root / image.steps["VOLUME"].lstrip("/") / "store.db").exists()

    proxy.start()
    upstream.wait_for_task().complete("flashed")
    assert (call.text(), upstream.executions) == ("flashed", 1)


@pytest.fixture
def manifest():
    return {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}


def variables_of(container, namespace):
    """As the kubelet sets them: `$(NAME)` stands for an earlier one."""
    fields, variables = {"metadata.namespace": namespace}, {}
    for each in container["env"]:
        value = each["value"] if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[each["name"]] = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], value)
    return variables


@pytest.fixture
def start_pod(manifest, tmp_path, launch, upstream, start_redis):
    """The manifest's container, with its Secret filled in by `secrets`."""
    (container,) = manifest["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": manifest["Secret"]["metadata"]["name"]}}]

    def start_pod(**secrets):
        image, port = Image(tmp_path, "proxy"), free_port()
        env = image.env | manifest["Secret"]["stringData"] | variables_of(container, namespace="tools")
        local = {"HOST": LOOPBACK, "PORT": port, "STORE_URL": start_redis().url, "UPSTREAMS__LAB__URL": upstream.url}
        changes = {f"MCP_TASK_PROXY_{name}": value for name, value in (local | secrets).items()}
        assert changes.keys() <= env.keys()
        return launch(Container, image.command(), LOOPBACK, port, env | changes)

    return start_pod


def test_a_pod_refuses_to_start_until_its_secret_is_filled_in(start_pod):
    pod = start_pod()
    assert pod.wait(60) == 1
    assert "MCP_TASK_PROXY_AUTH_TOKENS" in pod.log


def test_a_pod_passes_its_probes_and_serves_under_its_services_name(manifest, start_pod, upstream, connect):
    (container,) = manifest["Deployment"]["spec"]["template"]["spec"]["containers"]
    upstream.tokens = {"inner": "proxy"}
    pod = start_pod(AUTH_TOKENS="outer", UPSTREAMS__LAB__HEADERS__AUTHORIZATION="Bearer inner").wait_until_ready()

    for probe in ("readinessProbe", "livenessProbe"):
        assert get(pod, container[probe]["httpGet"]["path"], headers={"host": "10.1.2.3:8080"}).status_code == 200
    service = manifest["Service"]["metadata"]["name"]
    for host in (service, f"{service}.tools:80", f"{service}.tools.svc.cluster.local"):
        assert connect(f"{pod.origin}/lab/mcp", token="outer", headers={"host": host}).call("echo").text() == "echo"


def test_a_rolling_update_gives_each_pod_time_to_leave_the_service_and_drain(manifest):
    deployment = manifest["Deployment"]["spec"]
    pod = deployment["template"]["spec"]
    (container,) = pod["containers"]
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    (drain,) = (each["value"] for each in container["env"] if each["name"] == "MCP_TASK_PROXY_DRAIN_SECONDS")

    assert deployment["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert pod["terminationGracePeriodSeconds"] >= int(pause) + int(drain) + 10
    assert manifest["Service"]["spec"]["selector"] == deployment["template"]["metadata"]["labels"]
    assert container["ports"][0]["containerPort"] == int(dict(instructions("proxy"))["EXPOSE"])
