"""Runs the containers of manifests as a kubelet would, less the images and the mounts."""

import os
import re
import sys
from pathlib import Path

import yaml

from tests.e2e.schedulers.hosts import first_process

ROOT = Path(__file__).parents[3]
MANIFESTS = [
    manifest
    for path in sorted(ROOT.glob("deploy/kubernetes/*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
]
_NO_PRIVILEGES = ("setpriv", "--bounding-set=-all", "--no-new-privs")
_GRPC_PROBE = """
import grpc, sys
from grpc_health.v1 import health_pb2, health_pb2_grpc
with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    request = health_pb2.HealthCheckRequest(service=sys.argv[2])
    sys.exit(health_pb2_grpc.HealthStub(channel).Check(request, 5).status != 1)
"""


def manifest(kind, name):
    (found,) = (doc for doc in MANIFESTS if (doc["kind"], doc["metadata"]["name"]) == (kind, name))
    return found


def pods_of(cluster, hosts, kind, name):
    """All have their addresses and names before any starts."""
    workload = manifest(kind, name)
    spec = workload["spec"]
    return [
        Pod(cluster, hosts, workload, i) for i in range(spec.get("replicas") or spec["parallelism"])
    ]


class Pod:
    def __init__(self, cluster, hosts, workload, index):
        self._cluster = cluster
        self._hosts = hosts
        self._index = index
        owner = workload["metadata"]["name"]
        template = workload["spec"]["template"]
        self.name = f"{owner}-{index}"
        aliases = []
        if service := workload["spec"].get("serviceName"):
            selector = manifest("Service", service)["spec"]["selector"]
            assert selector.items() <= template["metadata"]["labels"].items()
            aliases = [f"{self.name}.{service}"]
        self._address = hosts.add(self.name, *aliases).address
        (self._container,) = template["spec"]["containers"]
        fields = {
            "metadata.name": self.name,
            "metadata.labels['job-name']": owner,
            # Two pods to a machine, and before Kubernetes 1.35, so that the label is missing.
            "spec.nodeName": f"machine-{index // 2}",
            "metadata.labels['topology.kubernetes.io/zone']": "",
        }
        self._variables = {
            variable["name"]: variable.get("value")
            or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            for variable in self._container.get("env", [])
        }
        volumes = {
            claim["metadata"]["name"]: self.name
            for claim in workload["spec"].get("volumeClaimTemplates", [])
        }
        for volume in template["spec"].get("volumes", []):
            if claim := volume.get("persistentVolumeClaim"):
                assert manifest("PersistentVolumeClaim", claim["claimName"])
                volumes[volume["name"]] = claim["claimName"]
            else:
                volumes[volume["name"]] = (
                    volume["secret"]["secretName"] if "secret" in volume else self.name
                )
        self._mounts = {
            mount["mountPath"]: cluster.folder / volumes[mount["name"]]
            for mount in self._container["volumeMounts"]
        }
        for folder in self._mounts.values():
            folder.mkdir(exist_ok=True)

    def start(self, script=None):
        words = [*self._container["command"], *self._container["args"]]
        words = [
            re.sub(r"\$\((\w+)\)", lambda match: self._variables[match[1]], word) for word in words
        ]
        words = [self._mounted(word) for word in words]
        if script:
            words[-1:] = script
        if self._container["resources"].get("limits", {}).get("cpu") == "1":
            cpus = sorted(os.sched_getaffinity(0))
            words = ["taskset", "-c", cpus[self._index % len(cpus)], *words]
        self.node = self._hosts.launch(self.name, *_NO_PRIVILEGES, *words, env=self._environment)
        return self

    def delete(self):
        first_process(self.node).terminate()

    def passes(self, name):
        probe = self._container[name]
        ports = {port["name"]: port["containerPort"] for port in self._container.get("ports", [])}
        ((kind, how),) = (item for item in probe.items() if isinstance(item[1], dict))
        port = ports.get(how.get("port"), how.get("port"))
        target = f"{self._address}:{port}"
        command = {
            "exec": map(self._mounted, how.get("command", [])),
            "grpc": [sys.executable, "-c", _GRPC_PROBE, target, how.get("service", "")],
            "httpGet": ["curl", "-sf", "--noproxy", "*", f"http://{target}{how.get('path')}"],
            "tcpSocket": ["bash", "-c", f": < /dev/tcp/{self._address}/{port}"],
        }[kind]
        return self._hosts.launch(self.name, *command, env=self._environment).wait() == 0

    @property
    def _environment(self):
        folders = [Path(sys.executable).parent, ROOT / ".venv/etcd/bin", os.environ["PATH"]]
        proxies = dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy"))
        return self._variables | proxies | {"PATH": ":".join(map(str, folders))}

    def _mounted(self, word):
        for path, folder in self._mounts.items():
            word = word.replace(f"{path}/", f"{folder}/")
        return word
