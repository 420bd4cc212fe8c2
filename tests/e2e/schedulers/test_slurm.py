"""Jobs under a real Slurm."""

import itertools
import json
import os
import random
import re
import shlex
from pathlib import Path

import pytest

import elastic
from elastic.launcher.platform.slurm import first_host, zone
from elastic.report import render
from tests.e2e.schedulers.slurm import Slurm
from tests.support.daemon import ELASTIC_RENDEZVOUS
from tests.support.learning import learner, no_step_was_repeated, step_in, steps_done, train

pytestmark = pytest.mark.root("Slurm's machines")

ROOT = Path(__file__).parents[3]
# So that only the signal can have brought the last steps into a checkpoint.
SELDOM = "--snapshot-every 1000000 --checkpoint-dir saved"
# In a file, since srun may be gone before the last lines.
NOTE_STEP = "rank or Path('done').write_text(str(index + 1))"
SHOW = """
import json, os, socket
names = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "CUDA_VISIBLE_DEVICES", "MASTER_ADDR")
print(json.dumps({"host": socket.gethostname(), **{name: os.getenv(name) for name in names}}))
"""


@pytest.fixture(autouse=True)
def show(cluster):
    cluster.write("show.py", SHOW)


def shown(output, *names):
    workers = [json.loads(text) for text in re.findall(r"\]: (\{.*\})", output)]
    return sorted(tuple(worker[name] for name in names) for worker in workers)


def training_command(**hooks):
    return shlex.join(learner(**hooks))


def saved_step(cluster):
    return step_in(elastic.checkpoint.latest(cluster.folder / "saved"))


def test_srun_needs_no_flags(slurm):
    assert (
        slurm.run("srun", "-N3", "printenv", "SLURM_STEP_NODELIST").stdout == "gpu[08-09,11]\n" * 3
    )

    done = slurm.run("srun", "-N3", "--gres=gpu:2", "elastic-run", "show.py")

    hosts = [host for host in ("gpu08", "gpu09", "gpu11") for _ in range(2)]
    assert shown(done.stdout, "RANK", "host") == [(str(i), host) for i, host in enumerate(hosts)]
    job = shown(done.stdout, "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "MASTER_ADDR")
    assert set(job) == {("6", "slurm-2.0", slurm.hosts.machines["gpu08"].address)}


@pytest.mark.long
def test_a_machines_zone_is_its_leaf_switch(cluster, hosts):
    topology = """
        SwitchName=left Nodes=gpu[08-09]
        SwitchName=right Nodes=gpu11
        SwitchName=spine Switches=left,right
    """
    slurm = Slurm(cluster, hosts, topology=topology)
    show = "echo $(env | grep -E '^SLURM(_TOPOLOGY_ADDR|D_NODENAME)')"

    lines = slurm.run("srun", "-N3", "sh", "-c", show).stdout.splitlines()

    tasks = [dict(pair.split("=") for pair in line.split()) for line in lines]
    zones = {task["SLURMD_NODENAME"]: zone(task) for task in tasks}
    assert zones == {"gpu08": "spine.left", "gpu09": "spine.left", "gpu11": "spine.right"}


def test_the_first_of_a_compressed_list_is_the_one_that_slurm_gives(slurm):
    shapes = ["gpu{}", "rack{}-gpu{}", "a_b.c-d{}", "10.0.0.{}", "x1c{}s0n{}"]
    ranges = ["[1-3]", "[008-011,14]", "[9,2-4]", "[09-10]", "[7]", "[0,00]", "[99-101]"]
    choose = random.Random(0).choice
    parts = [shape.format(first, choose(ranges)) for shape in shapes for first in ranges]
    lists = [",".join([part, *[choose(parts)] * choose([0, 1])]) for part in parts]
    lists += ["login", "login,gpu[1-2]", "gpu5,gpu[1-2]"]
    first_of_each = 'for list; do scontrol show hostnames "$list" | sed -n 1p; done'

    expected = slurm.ask("sh", "-c", first_of_each, "-", *lists).split()

    assert [first_host(hosts) for hosts in lists] == expected


@pytest.mark.long
def test_the_check_needs_no_flags_either(slurm):
    done = slurm.run("srun", "-N2", "-n3", "elastic-run", "--check", "show.py")

    assert done.stdout.count("The check passed on 3 nodes.") == 3


@pytest.mark.long
def test_a_script_that_gives_its_own_flags_gets_nothing_from_slurm(slurm):
    flags = "--nnodes 2 --master-addr gpu09 --node-rank $((1 - SLURM_PROCID))"

    done = slurm.run("srun", "-N2", "--gres=gpu:2", "sh", "-c", f"elastic-run {flags} show.py")

    workers = shown(done.stdout, "RANK", "host", "TORCHELASTIC_RUN_ID", "CUDA_VISIBLE_DEVICES")
    assert workers == [("0", "gpu09", "show.py", "0,1"), ("1", "gpu08", "show.py", "0,1")]


@pytest.mark.long
@pytest.mark.parametrize("gpus", ["--gres=gpu:4", "--gpus-per-task=2"], ids=["shared", "bound"])
def test_tasks_on_one_machine_have_their_own_gpus(slurm, gpus):
    done = slurm.run("srun", "-N1", "-n2", gpus, "elastic-run", "show.py")

    masks = shown(done.stdout, "RANK", "CUDA_VISIBLE_DEVICES")
    assert masks == [("0", "0,1"), ("1", "0,1"), ("2", "2,3"), ("3", "2,3")]


@pytest.mark.long
def test_jobs_and_steps_that_share_machines_stay_apart(cluster, slurm):
    # With a token each, since an embedded coordinator would otherwise serve them all.
    script = """
        for step in 0 1; do
            ELASTIC_TOKEN=$SLURM_JOB_ID.$step srun --overlap elastic-run wait.py &
        done
        wait
    """
    cluster.write("wait.py", f"{SHOW}import signal; signal.pause()")
    jobs = [slurm.submit(script, "--nodelist=gpu08,gpu09", "-N2") for _ in range(2)]

    for job in jobs:
        job.log.wait_for(r"(?s)(WORLD_SIZE.*){4}")
        names = [(f"slurm-{job.number}.{step}", "2") for step in (0, 0, 1, 1)]
        assert shown(job.log.stdout, "TORCHELASTIC_RUN_ID", "WORLD_SIZE") == names


@pytest.mark.long
def test_machines_whose_names_only_slurm_knows_find_each_other(cluster, hosts):
    slurm = Slurm(cluster, hosts, names=("cloud1", "cloud2"), names_resolve=False)

    done = slurm.run("srun", "-N2", "elastic-run", "show.py")

    assert shown(done.stdout, "WORLD_SIZE") == [("2",)] * 2


@pytest.mark.long
def test_a_heterogeneous_step_is_one_job(slurm):
    command = ("elastic-run", "show.py")

    done = slurm.run("srun", "-N1", "--gres=gpu:1", *command, ":", "-N2", "--gres=gpu:2", *command)

    assert shown(done.stdout, "RANK", "WORLD_SIZE") == [(str(rank), "5") for rank in range(5)]


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--standalone", "--nnodes=1", "--master-port=29501"])
def test_private_jobs_stay_private(slurm, flag):
    done = slurm.run("srun", "-N2", "--gres=gpu:2", "elastic-run", flag, "show.py")

    assert shown(done.stdout, "host", "WORLD_SIZE") == [("gpu08", "1"), ("gpu09", "1")]


@pytest.mark.long
def test_a_job_may_use_the_daemon(slurm):
    serve = ("serve", "--listen=0.0.0.0", "--data-dir=records")
    slurm.launch(*ELASTIC_RENDEZVOUS, *serve).wait_for("listening on")

    flags = ("--rdzv-backend=daemon", "--rdzv-endpoint=head")
    done = slurm.run("srun", "-N2", "elastic-run", *flags, "show.py")

    assert shown(done.stdout, "WORLD_SIZE", "TORCHELASTIC_RUN_ID") == [("2", "slurm-1.0")] * 2


@pytest.mark.long
@pytest.mark.parametrize("where", ["batch", "chained", "salloc", "pty"])
def test_without_srun_it_runs_on_one_machine_and_says_so(cluster, slurm, where):
    script = "#!/bin/bash\nelastic-run show.py > out 2>&1; echo $? >> out\n"
    os.chmod(path := cluster.write("alone.sh", script), 0o755)
    out = cluster.folder / "out"
    submit = f'[ "$SLURM_PROCID" != 0 ] || sbatch -N2 {path}'
    command = {
        "batch": ("sbatch", "-N2", path),
        "chained": ("srun", "-N3", "bash", "-c", submit),
        "salloc": ("salloc", "-N2"),
        "pty": ("srun", "-N2", "--pty", "bash"),
    }[where]

    terminal, theirs = os.openpty()
    with open(terminal, "wb", buffering=0) as keyboard, open(theirs) as screen:
        streams = {"stdin": screen, "stdout": screen}
        slurm.launch("setsid", "--ctty", "--wait", *command, **streams, env={"SHELL": "/bin/sh"})
        keyboard.write(f"{path}\n".encode())
        cluster.wait_until(
            lambda: out.exists() and re.search(r"\n\d+\n$", out.read_text()), "its end", 0.05
        )

    assert shown(out.read_text(), "WORLD_SIZE") == [("1",)] and out.read_text().endswith("\n0\n")
    assert "this Slurm job has 2 machines, and the command runs only on this one" in out.read_text()


def batch_script_of_the_docs(command):
    script = re.search(r"(?s)#!/bin/bash\n(.*?)```", (ROOT / "docs/guides/slurm.md").read_text())[1]
    script, changes = re.subn(r"elastic-run .*train\.py", lambda _: command, script)
    assert changes == 1
    # Each of these nodes has four.
    script, changes = re.subn(r"(?m)^(#SBATCH .*--cpus-per-task)=\d+", r"\1=2", script)
    assert changes == 1
    return script


def test_at_the_time_limits_warning_the_job_saves_requeues_and_resumes(cluster, slurm):
    ends = "os.getenv('SLURM_RESTART_COUNT') and open('finish', 'w')"
    command = f"elastic-run --events events.jsonl {SELDOM} {training_command(before=ends)}"
    script = batch_script_of_the_docs(command)
    job = slurm.submit(script, "-N2", "--gpus-per-node=1")
    train(cluster, 1)

    # As `--signal=B:USR1` does. Slurm looks at time limits too seldom for a quick test.
    slurm.ask("scancel", "--signal=USR1", "--batch", job.number)

    job.wait_for_state("PENDING")
    done = saved_step(cluster)
    job.start_soon()
    resumed = cluster.wait_for_event("events.jsonl", "resume")
    assert resumed["step"] == done and resumed["source"].startswith(f"{cluster.folder}/saved/")
    job.log.wait_for("has finished")
    job.wait_for_state("COMPLETED")
    assert no_step_was_repeated(cluster) and "failure" not in job.output
    (told,) = render.write([str(cluster.folder / "events.jsonl")], os.devnull)
    assert told.startswith(f"slurm-{job.number}.0: finished, 2 generations, 0 failures, 0 steps")


@pytest.mark.long_except("docs-full-TERM")
@pytest.mark.parametrize(
    ("script", "whom", "number"),
    [
        case
        for case in itertools.product(
            ["docs", "bare"], ["steps", "batch", "full"], ["TERM", "USR1"]
        )
        # There srun sends SIGKILL.
        if case != ("bare", "full", "TERM")
    ],
)
def test_a_signal_leads_to_a_checkpoint_of_the_last_step(cluster, slurm, script, whom, number):
    command = f"elastic-run {SELDOM} {training_command(late=NOTE_STEP)}"
    text = batch_script_of_the_docs(command) if script == "docs" else f"srun {command}\necho after"
    job = slurm.submit(text, "-N2", "--gpus-per-node=1")
    train(cluster, 1)

    slurm.ask("scancel", f"--signal={number}", *[f"--{whom}"] * (whom != "steps"), job.number)

    is_requeued = (script, number) == ("docs", "USR1")
    job.wait_for_state("PENDING" if is_requeued else "(COMPLETED|FAILED|CANCELLED)")
    assert saved_step(cluster) == int((cluster.folder / "done").read_text())


@pytest.mark.long
@pytest.mark.parametrize("number", ["TERM", "USR1"])
def test_without_srun_exec_lets_the_signal_through(cluster, slurm, number):
    job = slurm.submit(f"exec elastic-run {SELDOM} {training_command()}")
    train(cluster, 1)

    slurm.ask("scancel", f"--signal={number}", "--batch", job.number)

    job.wait_for_state("FAILED")
    assert saved_step(cluster) == job.output.count("did step")


@pytest.mark.long
@pytest.mark.parametrize("how", ["time limit", "warning", "requeue", "cancel"])
@pytest.mark.parametrize("script", ["docs", "bare"])
def test_slurm_itself_ends_a_job_and_loses_no_step(cluster, slurm, script, how):
    command = f"elastic-run {SELDOM} {training_command(settings='step_time = 0.2', late=NOTE_STEP)}"
    text = batch_script_of_the_docs(command) if script == "docs" else f"srun {command}"
    flags = ["-N2", "--gpus-per-node=1", "--time=60", *["--signal=USR1@300"] * (how == "warning")]
    job = slurm.submit(text.replace("--signal=USR1@120", ""), *flags)
    train(cluster, 1)

    update = ("scontrol", "update", f"JobId={job.number}")
    order, state = {
        "time limit": ((*update, "TimeLimit=1"), "TIMEOUT"),
        "warning": ((*update, "TimeLimit=4"), "PENDING" if script == "docs" else "FAILED"),
        "requeue": (("scontrol", "requeue", job.number), "PENDING"),
        "cancel": (("scancel", job.number), "CANCELLED"),
    }[how]

    slurm.ask(*order)

    job.wait_for_state(state)
    assert saved_step(cluster) == int((cluster.folder / "done").read_text())


@pytest.mark.long
def test_with_no_kill_the_job_outlives_a_machine(cluster, slurm):
    flags = "--nnodes 2:3 --snapshot-every 1 --rdzv-conf last_call_timeout=600,heartbeat_timeout=2"
    flags += " --events events.jsonl"
    job = slurm.submit(
        f"srun --no-kill --kill-on-bad-exit=0 elastic-run {flags} {training_command()}",
        "-N3",
        "--no-kill",
    )
    train(cluster, 1)

    slurm.machines["gpu11"].kill()
    slurm.ask("scontrol", "update", "NodeName=gpu11", "State=DOWN", "Reason=test")

    assert len(cluster.wait_for_event("events.jsonl", "generation", generation=2)["nodes"]) == 2
    cluster.wait_for_event("events.jsonl", "resume", source="memory")
    train(cluster, 2)
    (cluster.folder / "finish").touch()
    job.log.wait_for("(?s)(has finished.*){2}")
    assert steps_done(cluster, 2)[0] > 0
    job.wait_for_state("(COMPLETED|FAILED)")


@pytest.mark.long
def test_lightning_goes_by_our_ranks_and_not_by_slurms(slurm):
    script = ROOT / "tests/integration/hugging_face/unchanged/with_lightning.py"

    job = slurm.launch("srun", "-N1", "-n2", "--gres=gpu:4", "elastic-run", script)

    job.wait_for("(?s)(generation 1 is held.*){4}")
    assert job.stdout.count("of 4 did step 3") == 4
    assert re.findall(r"\[rank(\d)\]: speaks for rank 0", job.stdout) == ["0"]
