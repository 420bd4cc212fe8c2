"""A real Slurm for tests: a slurmctld, and a slurmd on each of several machines."""

import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

from tests.support.cluster import DEADLINE

_HOME = Path(__file__).parents[3] / ".venv" / "slurm"
_LIBRARIES = _HOME / "lib" / sysconfig.get_config_var("MULTIARCH")
# The shell is there to reap.
_UNDER_A_SHELL = ("bash", "-c", '"$@"; exit', "-")

# The machines reach nothing but each other, so they need no authentication.
_CONF = """
ClusterName=test
SlurmctldHost=head
AuthType=auth/none
CredType=cred/none
SlurmUser=root
PluginDir={libraries}/slurm-wlm
PlugStackConfig={folder}/plugstack.conf
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
ReturnToService=2
KillWait=60
GresTypes=gpu
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    GPUS = 4

    def __init__(
        self, cluster, hosts, names=("gpu08", "gpu09", "gpu11"), names_resolve=True, topology=""
    ):
        assert _HOME.exists(), "Slurm is not in .venv/slurm. `make test` puts it there, for root."
        self._cluster = cluster
        self.hosts = hosts
        self.folder = folder = cluster.folder / "slurm"
        (folder / "state").mkdir(parents=True)
        self.hosts.add("head")
        nodes = "\n".join(
            f"NodeName={name} NodeAddr={self.hosts.add(name, is_known=names_resolve).address} "
            f"CPUs=4 Gres=gpu:{self.GPUS}"
            for name in names
        )
        conf = _CONF.format(libraries=_LIBRARIES, folder=folder, nodes=nodes)
        if topology:
            conf += "TopologyPlugin=topology/tree\n"
            (folder / "topology.conf").write_text(textwrap.dedent(topology))
        (folder / "slurm.conf").write_text(conf)
        # slurmd wants one, and with the plug-ins above this one touches nothing.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm only hands out their numbers.
        for number in range(self.GPUS):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{self.GPUS - 1}]\n")
        self._environment = cluster.environment | {
            **self.hosts.environment,
            "SLURM_CONF": str(folder / "slurm.conf"),
            "LD_LIBRARY_PATH": f"{_LIBRARIES}:{_LIBRARIES}/slurm-wlm",
            "PATH": f"{_HOME}/bin:{Path(sys.executable).parent}:{cluster.environment['PATH']}",
        }
        self.controller = self._start("head", _HOME / "sbin/slurmctld", "-D", "-c")
        self.controller.wait_for("Running as primary controller")
        slurmd = _HOME / "sbin/slurmd", "-D", "-d", _HOME / "sbin/slurmstepd"
        self.machines = {name: self._start(name, *slurmd, "-N", name) for name in names}
        self.wait_for_answer(rf"\A(idle\n){{{len(names)}}}\Z", "sinfo", "-hN", "-o%T")

    def _start(self, name, *command):
        return self.hosts.launch(name, *_UNDER_A_SHELL, *command, env=self._environment)

    def launch(self, *command, env=None, **options):
        """On the machine that people log in to."""
        environment = self._environment | (env or {})
        return self.hosts.launch("head", *_UNDER_A_SHELL, *command, env=environment, **options)

    def run(self, *command, code=0, **options):
        done = self.launch(*command, **options)
        assert done.wait() == code
        return done

    def ask(self, *command):
        return subprocess.check_output(
            self.hosts.command("head", *command),
            env=self._environment,
            cwd=self._cluster.folder,
            timeout=DEADLINE,
            text=True,
        )

    def wait_for_answer(self, pattern, *command):
        # Slurm has no event to wait on.
        self._cluster.wait_until(
            lambda: re.search(pattern, self.ask(*command)), repr(pattern), recheck=0.2
        )

    def submit(self, script, *flags):
        text = f"#!/bin/bash\n{textwrap.dedent(script)}"
        path = self._cluster.write("job.sh", text)
        number = self.ask("sbatch", "--parsable", "--open-mode=append", *flags, path)
        return BatchJob(self, self._cluster, number.strip())


class BatchJob:
    def __init__(self, slurm, cluster, number):
        self._slurm = slurm
        self._cluster = cluster
        self.number = number
        path = cluster.folder / f"slurm-{number}.out"
        self._path = path
        path.touch()
        # As a node, so that its output can be waited on, and is shown if the test fails.
        self.log = cluster.launch("-qf", "-n+1", "-s0.05", path, program=["tail"])

    def wait_for_state(self, state):
        self._slurm.wait_for_answer(f"JobState={state}", "scontrol", "show", "job", self.number)

    def start_soon(self):
        """Slurm holds a requeued job back for as long as its last credential is valid."""
        # slurmd refuses a job that starts in the second in which it was ended.
        self._slurm.ask("scontrol", "update", f"JobId={self.number}", "StartTime=now+2")

    @property
    def output(self):
        return self._path.read_text()
