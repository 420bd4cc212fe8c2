"""The files of `deploy/`, and launchers in containers. No Kubernetes runs here."""

import http.server
import json
import re
import shutil
import signal
import ssl
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path

import kubernetes_validate
import psutil
import pytest

import elastic
from elastic.launcher.config.command_line import parse_flags
from tests.e2e.schedulers.hosts import first_process
from tests.e2e.schedulers.pods import MANIFESTS, ROOT, manifest, pods_of
from tests.support.certificates import Certificates
from tests.support.cluster import DEADLINE, ELASTIC_RUN, PUPPET, read_events
from tests.support.learning import finish, learner, no_step_was_repeated, step_in, train

in_containers = pytest.mark.root("namespaces")


@pytest.mark.parametrize("version", ["1.31", "1.37"])
def test_the_manifests_fit_kubernetes_schemas(version):
    for document in MANIFESTS:
        assert kubernetes_validate.validate(document, version, strict=True) == version

    with pytest.raises(kubernetes_validate.utils.ValidationError):
        kubernetes_validate.validate(MANIFESTS[0] | {"spec": {"port": 1}}, version, strict=True)


def test_a_pod_of_the_job_has_time_to_leave():
    pod = manifest("Job", "llama")["spec"]["template"]["spec"]

    flags = parse_flags(pod["containers"][0]["args"], {})

    assert float(flags.shutdown_timeout) < pod["terminationGracePeriodSeconds"]
    assert (ROOT / flags.command[0]).exists()


@pytest.mark.parametrize(
    ("kind", "name"),
    [("Job", "llama"), ("StatefulSet", "elastic-rendezvous"), ("StatefulSet", "elastic-etcd")],
)
def test_pods_keep_apart_from_their_own_kind_and_still_fit_on_one_machine(kind, name):
    template = manifest(kind, name)["spec"]["template"]
    # Kubernetes applies none of the constraints to a machine that lacks the label of one.
    (by_machine,) = template["spec"]["topologySpreadConstraints"]
    ((strength, (by_zone,)),) = template["spec"]["affinity"]["podAntiAffinity"].items()

    assert by_machine["whenUnsatisfiable"] == "ScheduleAnyway" and strength.startswith("preferred")
    terms = by_machine, by_zone["podAffinityTerm"]
    assert {term["topologyKey"]: term["labelSelector"]["matchLabels"] for term in terms} == {
        "kubernetes.io/hostname": template["metadata"]["labels"],
        "topology.kubernetes.io/zone": template["metadata"]["labels"],
    }


class SecretsApi(http.server.BaseHTTPRequestHandler):
    """Creates Secrets as Kubernetes' API server does, for the account with the token `allowed`."""

    def do_POST(self):
        secret = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        namespace = re.fullmatch("/api/v1/namespaces/(.+)/secrets", self.path)[1]
        key = namespace, secret["metadata"]["name"]
        if self.headers["Authorization"] != "Bearer allowed":
            self.send_response(403)
        elif key in self.server.secrets:
            self.send_response(409)
        else:
            self.server.secrets[key] = secret
            self.send_response(201)
        self.end_headers()


@pytest.fixture
def api(cluster):
    certificates = Certificates(cluster.folder / "certificates")
    cluster.write("account/ca.crt", Path(certificates.ca).read_text())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.cert, certificates.key)
    with http.server.HTTPServer(("127.0.0.1", 0), SecretsApi) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.secrets = {}
        cluster.in_thread(server.serve_forever)
        yield server
        server.shutdown()


def run_token_job(cluster, api, namespace, *, account_token="allowed", code=0):
    cluster.write("account/namespace", namespace)
    cluster.write("account/token", account_token)
    (container,) = manifest("Job", "elastic-token")["spec"]["template"]["spec"]["containers"]
    _, *words = *container["command"], *container["args"]
    mount = "/var/run/secrets/kubernetes.io/serviceaccount"
    assert mount in words[-1]
    words[-1] = words[-1].replace(mount, "account")
    host, port = api.server_address
    variables = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": str(port)}
    return cluster.run(*words, program=[sys.executable], env=variables, code=code)


def test_each_namespace_gets_a_random_token_once_and_the_pods_mount_it(cluster, api):
    outputs = [run_token_job(cluster, api, name).output for name in ("one", "two", "one")]

    assert outputs == [""] * 3 and not any(each["kind"] == "Secret" for each in MANIFESTS)
    first, second = api.secrets.values()
    assert kubernetes_validate.validate(first, "1.31", strict=True)
    assert first["stringData"] != second["stringData"]
    ((key, token),) = first["stringData"].items()
    assert len(bytes.fromhex(token)) == 32
    for workload in manifest("Job", "llama"), manifest("StatefulSet", "elastic-rendezvous"):
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        (volume,) = (volume for volume in pod["volumes"] if "secret" in volume)
        (mount,) = (mount for mount in container["volumeMounts"] if mount["name"] == volume["name"])
        assert volume["secret"] == {"secretName": first["metadata"]["name"]}
        assert f"--token-file={mount['mountPath']}/{key}" in container["args"]


def test_if_the_secret_cannot_be_created_the_message_gives_the_command(cluster, api):
    job = run_token_job(cluster, api, "one", account_token="another", code=1)

    assert "403 Forbidden" in job.stderr and "Traceback" not in job.stderr
    assert "kubectl create secret generic elastic-token --namespace one" in job.stderr


def test_the_dockerfile_copies_all_that_the_wheel_needs(tmp_path):
    text = (ROOT / "deploy/Dockerfile").read_text()
    for names in re.findall(r"(?m)^COPY (.*) /src/", text):
        for name in names.split():
            (shutil.copytree if name == "elastic" else shutil.copy)(ROOT / name, tmp_path / name)

    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    subprocess.run(build, cwd=tmp_path, check=True, timeout=DEADLINE)

    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert "elastic/launcher/signals.py" in wheel.namelist()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"\)\[(.*)\]", text)[1].split(",")
    assert set(extras) <= project["optional-dependencies"].keys()


def test_the_jobs_image_has_the_compilers_that_torch_compile_runs():
    stage = (ROOT / "deploy/Dockerfile").read_text().partition("FROM base AS job")[2]

    assert {"gcc", "g++"} <= set(re.search(r"apt-get install (.*)", stage)[1].split())


def wait_for_probe(pod, name):
    deadline = time.monotonic() + DEADLINE
    while not pod.passes(name):
        assert time.monotonic() < deadline, f"timed out waiting for {name} of {pod.name}"


@pytest.fixture
def daemons(cluster, hosts):
    cluster.write("elastic-token/token", "secret")
    members = pods_of(cluster, hosts, "StatefulSet", "elastic-etcd")
    replicas = pods_of(cluster, hosts, "StatefulSet", "elastic-rendezvous")
    # All at once, as after `kubectl apply`.
    for pod in members + replicas:
        pod.start()
    for pod in members + replicas:
        pod.node.wait_for("ready to serve client requests|listening on \\S+:29400")
        wait_for_probe(pod, "readinessProbe")
        assert pod.passes("livenessProbe")
    return replicas


@in_containers
def test_the_job_of_the_manifests_outlives_a_daemon_and_a_pod(cluster, hosts, daemons):
    # One pod fewer, which is cheaper.
    pods = pods_of(cluster, hosts, "Job", "llama")[:3]
    script = ["--nnodes=2:3", "--rdzv-conf=last_call_timeout=600", *learner()]
    for pod in pods[:2]:
        pod.start(script)
    wait_for_probe(pods[1], "startupProbe")
    assert not pods[2].passes("startupProbe")
    pods[2].start(script)
    train(cluster, 1)

    (leader,) = (pod for pod in daemons if "generation 1" in pod.node.output)
    leader.delete()
    assert leader.node.wait() == 0
    pods[0].delete()

    assert pods[0].node.wait() == 143
    train(cluster, 2)
    finish(cluster, *(pod.node for pod in pods[1:]))
    assert no_step_was_repeated(cluster)
    assert step_in(elastic.checkpoint.latest(cluster.folder / "llama-checkpoints/llama")) > 0


@in_containers
@pytest.mark.long
def test_the_job_of_the_manifests_outlives_both_pods_of_a_machine(cluster, hosts, daemons):
    flags = ["--rdzv-conf=last_call_timeout=600", "--snapshot-every=1", "--events=events.jsonl"]
    pods = pods_of(cluster, hosts, "Job", "llama")
    for rank, pod in enumerate(pods):
        pod.start([*flags, "--rdzv-backend=c10d", f"--node-rank={rank}", *learner()])
    train(cluster, 1)

    lost = [first_process(pod.node) for pod in pods[:2]]
    for container in lost:
        container.kill()

    assert cluster.wait_for_event("events.jsonl", "resume")["source"] == "memory"
    finish(cluster, *(pod.node for pod in pods[2:]))


@in_containers
@pytest.mark.long
def test_the_job_of_the_manifests_trains_its_own_script(cluster, hosts, daemons):
    (cluster.folder / "examples").symlink_to(ROOT / "examples")

    pods = [pod.start() for pod in pods_of(cluster, hosts, "Job", "llama")[:2]]

    assert [pod.node.wait() for pod in pods] == [0, 0]
    assert "step 199 " in pods[0].node.stdout + pods[1].node.stdout


def kubeflows_variables(kind, index):
    """It also sets those of a worker, for scripts that run with no launcher."""
    of_a_worker = {"RANK": str(index), "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
    variables = {
        "fixed": {
            "NNODES": 2,
            "NODE_RANK": index,
            "MASTER_ADDR": "pod-0.job",
            "MASTER_PORT": 29500,
        },
        "elastic": {
            "NNODES": "1:2",
            "RDZV_BACKEND": "c10d",
            "RDZV_ENDPOINT": "pod-0.job:23456",
            "RDZV_ID": "none",
            "RDZV_CONF": "last_call_timeout=600",
            "MAX_RESTARTS": 100,
        },
    }[kind] | {"NPROC_PER_NODE": 1}
    return of_a_worker | {f"PET_{name}": str(value) for name, value in variables.items()}


@in_containers
@pytest.mark.long_except("fixed")
@pytest.mark.parametrize("kind", ["fixed", "elastic"])
def test_a_kubeflow_job_needs_no_flags_and_outlives_its_first_pod(cluster, hosts, kind):
    def start(index):
        variables = kubeflows_variables(kind, index) | {"ELASTIC_CHECKPOINT_DIR": "saved"}
        variables["PET_EVENTS"] = "events.jsonl"
        return hosts.launch(f"pod-{index}", ELASTIC_RUN, *learner(), env=variables)

    def has_both_again():
        events = read_events(cluster.folder / "events.jsonl")
        sizes = [event["world_size"] for event in events if event["event"] == "generation"]
        return 2 in sizes[1:]

    hosts.add("pod-0"), hosts.add("pod-1")
    first = start(0)
    second = start(1)
    # DNS has a pod's name only once it runs.
    second.wait_for("pod-0.job")
    hosts.publish("pod-0", "pod-0.job")
    train(cluster, 1)

    first_process(first).terminate()
    assert first.wait() == 143
    again = start(0)

    assert cluster.wait_for_event("events.jsonl", "resume")["step"] > 0
    # The other pod may have gone on alone meanwhile.
    cluster.wait_until(has_both_again, "a later generation of both pods", recheck=0.01)
    finish(cluster, again, second)
    assert no_step_was_repeated(cluster)


@pytest.fixture
def container(hosts):
    hosts.add("pod")
    return lambda *words: hosts.launch("pod", ELASTIC_RUN, *words)


@in_containers
def test_as_pid_1_it_reaps_orphans_and_passes_signals_on(cluster, container):
    script = """
        import signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("got TERM"))
        print("ready")
        while True:
            signal.pause()
    """
    node = container("--signals-to-handle=SIGUSR1", cluster.write("wait.py", script))
    node.wait_for("ready")
    init = first_process(node)
    (launcher,) = init.children()

    # As `kubectl exec` would leave one.
    enter = ["nsenter", "--pid", f"--target={init.pid}"]
    subprocess.run([*enter, "sh", "-c", "sleep 600 &"], check=True, timeout=DEADLINE)
    (orphan,) = set(init.children()) - {launcher}
    orphan.kill()

    cluster.wait_until(lambda: not psutil.pid_exists(orphan.pid), "it to be reaped", recheck=0.01)
    init.send_signal(signal.SIGUSR1)
    node.wait_for("got USR1")
    init.terminate()
    assert node.wait() == 143 and "got TERM" in node.stderr


@in_containers
def test_as_pid_1_it_exits_with_the_launchers_code(container):
    assert container("--no-such-flag", PUPPET).wait() == 2
