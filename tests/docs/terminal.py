"""Types a block's commands as a reader would, with every host on loopback and every port free."""

import os
import re
import shlex
import shutil
import sys
from functools import cached_property
from pathlib import Path

from tests.docs import files
from tests.docs.pages import ROOT, our_command
from tests.support.cluster import PUPPET, free_port

BIN = Path(sys.executable).parent
# These keep an example short, and off the network.
_ARGUMENTS = {"examples/lora.py": ["--model", "tiny", "--length=16"]}
_NVIDIA_SMI = "#!/bin/sh\necho 'GPU 0: Stand-in (UUID: GPU-0)'\n"


class Terminal:
    def __init__(self, cluster, start_etcd, real_examples=False):
        self._cluster = cluster
        self._start_etcd = start_etcd
        self._real = real_examples
        self._ports = [free_port(), free_port()]
        self._http = free_port()
        self._job = []
        self._servers = []
        self._codes = []

        folder = cluster.folder
        shutil.copytree(ROOT / "examples", folder / "examples")
        scripts = [] if real_examples else (folder / "examples").glob("*.py")
        for script in [folder / "train.py", *scripts]:
            shutil.copy(PUPPET, script)
        cluster.write("token", "secret\n")
        os.chmod(cluster.write("bin/nvidia-smi", _NVIDIA_SMI), 0o755)
        cluster.environment.pop("CUDA_VISIBLE_DEVICES", None)
        cluster.environment |= {
            "PATH": f"{folder}/bin:{BIN}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(folder / "state"),
            "PET_RDZV_CONF": "last_call_timeout=0",
            "OMP_NUM_THREADS": "1",
            "HF_HOME": str(folder / "hf"),
            "HF_HUB_OFFLINE": "1",
        }

    def follow(self, block):
        """Every exit code. A job runs until the next one starts, and a daemon until the end."""
        for line in block.commands():
            print("$", line)
            self._type(line)
        self._finish_job()
        for server in self._servers:
            server.process.terminate()
            self._codes.append(server.wait())
        return self._codes

    def _type(self, line):
        words = shlex.split(line, comments=True)
        variables = {"CUDA_VISIBLE_DEVICES": ""} if self._real and "examples/" in line else {}
        while re.match(r"[A-Z_]+=", words[0]):
            variables.update([words.pop(0).split("=", 1)])
        match [os.path.basename(words[0]), *words[1:]]:
            case ["elastic-run", *_]:
                self._start_job(self._here(our_command(line)), variables)
            case ["elastic-rendezvous", "serve", *_]:
                self._serve(our_command(line))
            case ["elastic-rendezvous", "report", *_]:
                self._finish_job()
                self._run(our_command(line))
            case ["elastic-rendezvous", *_]:
                self._operate(our_command(line), variables)
            case ["elastic-ckpt", *_]:
                self._run(self._here(our_command(line)), env=variables)
            case ["python", script, *_] if script.startswith("examples/"):
                if self._real:
                    self._run(self._here(words), env=variables)
            case ["tensorboard", *_]:
                if self._real:
                    self._run([*words, "--inspect"])
            case ["curl", *_]:
                self._fetch(words)
            case ["export" | "(umask", *_] if _is_local(line):
                done = self._run(["bash", "-ec", f"{line}\nenv -0"])
                pairs = (entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
                self._cluster.environment.update(pairs)
            case _:
                raise AssertionError(
                    f"nothing runs `{line}`. Teach tests/docs/terminal.py, or give its block a "
                    "reason in tests/docs/enrolment.py."
                )

    def _launch(self, words, **options):
        files.provide(self._cluster.folder, words)
        return self._cluster.launch(*words[1:], program=words[:1], **options)

    def _run(self, words, **options):
        done = self._launch(words, **options)
        self._codes.append(done.wait())
        return done

    def _wait(self, nodes, condition):
        def ready():
            assert all(node.process.poll() is None for node in nodes), "it has ended too early"
            return condition()

        self._cluster.wait_until(ready, "the command to start", recheck=0.1)

    # Hosts and ports

    @cached_property
    def _etcd(self):
        return self._start_etcd().endpoints

    def _here(self, words, replica=0):
        words = [
            part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])
        ]
        is_etcd = (_value(words, "--rdzv-backend") or "").startswith("etcd")

        def moved(flag, value):
            match flag.replace("_", "-"):
                case "--master" if value.startswith("etcd://"):
                    return f"etcd://{self._etcd}"
                case "--etcd" | "--rdzv-endpoint" if is_etcd or flag == "--etcd":
                    return self._etcd
                case "--rdzv-endpoint" | "--endpoint" | "--master":
                    ports = self._ports[: value.count(",") + 1]
                    return ",".join(f"127.0.0.1:{port}" for port in ports)
                case "--listen":
                    return f"127.0.0.1:{self._ports[replica]}"
                case "--http":
                    return f"127.0.0.1:{free_port() if replica else self._http}"
                case "--master-addr" | "--local-addr" | "--host":
                    return "127.0.0.1"
                case "--master-port":
                    return str(self._ports[0])
            may_go_out = flag == "--ips" or flag.endswith("-command") or "://" in value
            assert not may_go_out, f"{flag} {value} has no stand-in"
            return value.lstrip("/~")

        words = [moved(*pair) for pair in zip(["", *words], words, strict=False)]
        for script in [
            word for word in words if self._real and re.fullmatch(r"examples/.*\.py", word)
        ]:
            words += _ARGUMENTS.get(script, ["--steps=2"])
        return words

    # Commands that go on

    def _start_job(self, words, variables):
        self._finish_job()
        for node in range(int((_value(words, "--nnodes") or "1").partition(":")[0])):
            if "--node-rank" in words:
                words[words.index("--node-rank") + 1] = str(node)
            self._job.append(self._launch(words, env=variables))
        if self._real and "train.py" not in words:
            self._finish_job()
            return
        workers = self._cluster.workers
        self._wait(
            self._job, lambda: workers and len(workers) == int(workers[0].environment["WORLD_SIZE"])
        )

    def _finish_job(self):
        while self._cluster.workers:
            self._cluster.workers.pop().do("sys.exit(0)")
        while self._job:
            self._codes.append(self._job.pop().wait())

    def _serve(self, words):
        words += [] if _value(words, "--listen") else ["--listen", "any"]
        for replica in range(2 if _value(words, "--etcd") else 1):
            self._servers.append(self._launch(self._here(words, replica)))
        self._wait(
            self._servers, lambda: all("listening on" in server.output for server in self._servers)
        )

    def _operate(self, words, variables):
        # The default port may be somebody's own daemon.
        if not (_value(words, "--endpoint") or _value(words, "--etcd")):
            words += ["--endpoint", "any"]
            if not self._servers:
                self._serve(["elastic-rendezvous", "serve"])
        self._run(self._here(words), env=variables)

    def _fetch(self, words):
        (url,) = [word for word in words if "://" in word]
        words[words.index(url)] = re.sub("//[^/]*", f"//127.0.0.1:{self._http}", url, count=1)
        # With no terminal, it asks its input for the password.
        with open(self._cluster.folder / "token") as token:
            self._run([*words, "--fail", "--noproxy", "*"], stdin=token, start_new_session=True)


def _is_local(line):
    programs = re.findall(r"[(;|&`]\s*([\w./-]+)", line.partition(" # ")[0])
    return set(programs) <= {"cat", "umask", "openssl"}


def _value(words, flag):
    spelled = [part for word in words for part in word.replace("_", "-").split("=", 1)]
    return spelled[spelled.index(flag) + 1] if flag in spelled else None
