"""Named machines for tests. Each has its own network, host name, mounts and processes."""

import psutil

_ENTER = (
    'hostname "$1" && mount --bind "$2" /etc/hosts && mount -t tmpfs -o mode=755 none /run '
    '&& shift 2 && exec "$@"'
)
_ALONE = ("unshare", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")


class Hosts:
    def __init__(self, cluster, network):
        self._cluster = cluster
        self._network = network
        self._file = cluster.folder / "hosts"
        self._file.write_text("127.0.0.1 localhost\n")
        self.machines = {}
        # Not the cluster's, since a machine that is switched off cleans nothing up.
        (cluster.folder / "tmp").mkdir()
        self.environment = {"TMPDIR": str(cluster.folder / "tmp"), "GLOO_SOCKET_IFNAME": "eth0"}

    def add(self, name, *aliases, is_known=True):
        self.machines[name] = machine = self._network.machine()
        if is_known:
            self.publish(name, name, *aliases)
        return machine

    def publish(self, name, *names):
        with self._file.open("a") as file:
            print(self.machines[name].address, *names, file=file)

    def command(self, name, *words):
        """As the first process of a container there. Killing it kills all of the container."""
        return self.machines[name].command(
            *_ALONE, "sh", "-c", _ENTER, "-", name, self._file, *words
        )

    def launch(self, name, *words, env=None, **options):
        env = self.environment | (env or {})
        return self._cluster.launch(*words, program=self.command(name), env=env, **options)


def first_process(container):
    (process,) = psutil.Process(container.pid).children()
    return process
