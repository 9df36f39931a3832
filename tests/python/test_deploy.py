"""The files of deploy/, each under its own tool. No container or cluster is started."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

import lossd
from draws import plain_grpo
from lossd._command import PROGRAM
from servers import Server, run_lossd, wait_until

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/lossd"
EVERYTHING = (
    "auth.tokenSecret=tokens,auth.tlsSecret=tls,auth.clientCaSecret=ca,replicas=2,workspace=1GiB,"
    "heads.claim=models,heads.paths.teacher=/models/teacher,drainSeconds=100,"
    "monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboards=true"
)
GROUP = "shards.hosts=3,shards.devices=2,shards.secret=group"


def tool(name, *arguments, check=True):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    result = subprocess.run([name, *arguments], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def assert_flags_exist(words):
    flags = {word.split("=")[0] for word in words if word.startswith("--")}
    assert flags
    assert flags <= set(re.findall(r"--[\w-]+", run_lossd("serve", "--help").stdout))


@pytest.fixture(scope="module")
def helm():
    """Debian has no helm, so it comes from conda-forge."""
    folder = ROOT / "build/helm"
    program = shutil.which("helm") or folder / "bin/helm"
    if not Path(program).exists():
        tool("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "kubernetes-helm")
    return lambda *arguments, values, **options: tool(
        program, *arguments, CHART, "--set", f"image.repository=lossd,{values}", **options
    )


def rendered(helm, values):
    documents = yaml.safe_load_all(helm("template", "train", values=values).stdout)
    return {document["kind"]: document for document in documents}


def stateful_sets(helm, values):
    documents = yaml.safe_load_all(helm("template", "train", values=values).stdout)
    return [document["spec"] for document in documents if document["kind"] == "StatefulSet"]


def test_the_alert_rules_pass_their_unit_tests():
    tool("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yaml")
    tool("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yaml")
    rules, tests = ((DEPLOY / f"prometheus/alerts{end}.yaml").read_text() for end in ("", "_test"))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))


def test_compose_is_valid_and_publishes_on_loopback_only():
    files = ["-f", DEPLOY / "compose.yaml", "-f", DEPLOY / "compose.gpu.yaml"]
    tool("docker-compose", *files, "config", "--quiet")
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert_flags_exist(services["lossd"]["command"])
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service["ports"])
        sources = [volume.split(":")[0] for volume in service.get("volumes", [])]
        assert all((DEPLOY / source).is_dir() for source in sources if source.startswith("."))


def test_systemd_accepts_the_unit(tmp_path):
    unit = (DEPLOY / "systemd/lossd.service").read_text()
    (tmp_path / "lossd.service").write_text(unit.replace("/opt/lossd/bin/lossd", str(PROGRAM)))
    result = tool("systemd-analyze", "verify", tmp_path / "lossd.service")
    assert "lossd.service" not in result.stderr  # an unknown key is only a warning


def unit_settings(key):
    return re.findall(rf"^{key}=(.*)", (DEPLOY / "systemd/lossd.service").read_text(), re.MULTILINE)


def test_the_unit_prepares_the_gpu_as_root_and_never_falls_back_to_the_cpu():
    assert any(
        re.match(r"-\+nvidia-modprobe .*--unified-memory", line)
        for line in unit_settings("ExecStartPre")
    )
    _, *words, _ = unit_settings("ExecStart")[0].split()
    result = run_lossd(
        *words, "--listen=127.0.0.1:0", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.returncode == 1
    assert "CUDA" in result.stderr or "GPU" in result.stderr
    with Server(*words[1:]) as server:
        assert " on cpu " in server.log()


def test_the_units_socket_is_open_to_its_group_alone(tmp_path):
    masked = ["sh", "-c", f'umask {unit_settings("UMask")[0]} && exec "$@"', "sh"]
    with Server(listen=f"unix:{tmp_path}/socket", prefix=masked):
        assert (tmp_path / "socket").stat().st_mode & 0o777 == 0o770


def test_the_chart_runs_as_root_only_to_lock_memory(helm):
    for values, user, added in (("", 10001, None), (",shards.lockMemory=true", 0, ["IPC_LOCK"])):
        for hosts in stateful_sets(helm, f"auth.insecure=true,{GROUP}{values}"):
            pod = hosts["template"]["spec"]
            assert pod["securityContext"]["runAsUser"] == user
            assert pod["securityContext"]["runAsNonRoot"] == (user != 0)
            capabilities = pod["containers"][0]["securityContext"]["capabilities"]
            assert (capabilities["drop"], capabilities.get("add")) == (["ALL"], added)


@pytest.mark.parametrize(
    "values", ["auth.insecure=true,gpu.enabled=false", EVERYTHING, f"{EVERYTHING},{GROUP}"]
)
def test_the_chart_lints_and_passes_real_flags(helm, values):
    helm("lint", "--strict", values=values)
    for hosts in stateful_sets(helm, values):
        pod = hosts["template"]["spec"]
        (container,) = pod["containers"]
        assert container["image"] == f"lossd:{lossd.__version__}"
        assert_flags_exist(container["args"])
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert set(mounts) == {volume["name"] for volume in pod["volumes"]}
        for path in re.findall(r"=(/\S+)", " ".join(container["args"])):
            assert str(Path(path).parent) in mounts.values()


def test_only_the_first_host_of_a_group_is_served_and_has_the_clients_secrets(helm):
    values = f"{EVERYTHING},{GROUP}"
    service, sets = rendered(helm, values)["Service"]["spec"], stateful_sets(helm, values)
    assert service["publishNotReadyAddresses"]
    assert [hosts["replicas"] for hosts in sets] == [2, 2, 2]
    for index, hosts in enumerate(sets):
        (container,) = hosts["template"]["spec"]["containers"]
        wanted = {"--device=cuda:0,cuda:1", "--world-size=6", f"--rank={2 * index}"}
        assert wanted <= set(container["args"])
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 2}
        mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert {"/dev/shm", "/secrets/group"} <= mounts
        labels = hosts["template"]["metadata"]["labels"].items()
        chosen = [other["selector"]["matchLabels"].items() <= labels for other in sets]
        assert chosen == [other is hosts for other in sets]
        first = service["selector"].items() <= labels, "/secrets/token" in mounts
        assert (*first, "livenessProbe" in container) == (index == 0,) * 3


def test_the_commands_of_a_groups_pods_make_one_server(helm, tmp_path):
    """On this host, with the addresses and the secret that a cluster would give them."""
    values = "auth.insecure=true,gpu.enabled=false,shards.hosts=2,shards.secret=group"
    (tmp_path / "secret").write_text("0123456789abcdef" * 4)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        rendezvous = f"127.0.0.1:{spare.getsockname()[1]}"
    local = {
        "$(POD_IP):50052": rendezvous,
        "train-lossd-$(REPLICA).train-lossd:50052": rendezvous,
        "0.0.0.0:50051": f"unix:{tmp_path}/socket",
        "0.0.0.0:9464": "off",
        "/secrets/group": str(tmp_path),
    }
    with contextlib.ExitStack() as stack:
        pods = []
        for hosts in stateful_sets(helm, values):
            words = hosts["template"]["spec"]["containers"][0]["args"]
            for text, replacement in local.items():
                words = [word.replace(text, replacement) for word in words]
            pods.append(stack.enter_context(subprocess.Popen([PROGRAM, *words])))
            stack.callback(pods[-1].kill)
        wait_until(lambda: run_lossd("status", f"unix:{tmp_path}/socket").returncode == 0, 60)
        with lossd.connect(f"unix:{tmp_path}/socket") as client:
            assert len(client.status()["ranks"]) == 2
            plain_grpo().check()
        pods[0].terminate()
        assert [pod.wait(60) for pod in pods] == [0, 0]


def test_the_chart_asks_for_a_gpu_probes_and_time_to_drain(helm):
    for values, probe in (
        ("auth.tokenSecret=t,drainSeconds=100", "grpc"),
        (EVERYTHING, "tcpSocket"),
    ):
        pod = rendered(helm, values)["StatefulSet"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
        assert pod["terminationGracePeriodSeconds"] > 100
        for kind in ("startup", "readiness", "liveness"):
            assert container[f"{kind}Probe"][probe] == {"port": 50051}


def test_the_chart_carries_the_alerts_and_dashboards(helm):
    kinds = rendered(helm, EVERYTHING)
    rules = yaml.safe_load((DEPLOY / "prometheus/alerts.yaml").read_text())
    assert kinds["PrometheusRule"]["spec"] == rules
    boards = {
        f"lossd-{path.name}": path.read_text() for path in DEPLOY.glob("grafana/dashboards/*")
    }
    assert kinds["ConfigMap"]["data"] == boards
    monitor, labels = kinds["ServiceMonitor"]["spec"], kinds["Service"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["jobLabel"]] == "lossd"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("replicas=1", "auth: got nothing"),
        ("auth.clientCaSecret=ca", "auth.tlsSecret: got nothing"),
        ("auth.insecure=true,shards.hosts=2", "shards.secret: got nothing"),
        ("auth.insecure=true,drainSecond=5", "drainSecond"),
    ],
)
def test_the_chart_refuses_unsafe_or_misspelt_values(helm, values, message):
    result = helm("template", values=values, check=False)
    assert result.returncode != 0
    assert message in result.stderr
