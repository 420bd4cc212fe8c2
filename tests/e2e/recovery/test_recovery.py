"""A `job.steps` loop gets its state back after a failure. The learner checks that it is right."""

import json
import re
import signal
import socket
from pathlib import Path

import psutil
import pytest

from elastic.net.address import AgentAddress
from elastic.net.rpc import RpcRefusedError
from elastic.net.security import Security, Tls
from elastic.snapshot.metadata import Inventory
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import GetInventory
from tests.support.certificates import Certificates
from tests.support.cluster import read_events
from tests.support.daemon import wait_for_state
from tests.support.learning import (
    EVERY_STEP,
    TOGETHER,
    finish,
    learner,
    snapshot_buffers,
    snapshot_port,
    start,
    steps_done,
    train,
)

LARGE = "rows = 1 << 16"
LARGE_BYTES = 2 << 20
STAND_STILL = "at(None, 6) and hang()"


def resume_alone(node, workers=1):
    """Waits until that node goes on from memory with no other, and returns the event."""
    generation = node.wait_for_event("generation", world_size=workers)["generation"]
    return node.wait_for_event("resume", generation=generation, source="memory")


def kill_together(*nodes):
    for node in nodes:
        node.signal(signal.SIGSTOP)
    for node in nodes:
        node.kill()


def test_a_killed_worker_resumes_from_its_own_nodes_memory_with_its_random_state(cluster):
    script = learner(
        settings="total = 8",
        before="random.seed(rank); np.random.seed(rank); state['own'] = elastic.PerRank([])",
        early="state['own'].value.append(draw())",
        late="at(1, 5) and die()",
        after="random.seed(rank); np.random.seed(rank);"
        "assert state['own'].value == [draw() for _ in range(8)]",
    )

    flags = ("--nproc-per-node", 3, "--max-restarts", 1, "--events", "events.jsonl")
    node = cluster.run(*flags, *EVERY_STEP, *script)

    assert "resuming at step 5, from memory" in node.stderr
    assert steps_done(cluster, 2) == [5, 6, 7]
    (event,) = [e for e in read_events(cluster.folder / "events.jsonl") if e["event"] == "resume"]
    assert (event["generation"], event["step"], event["source"]) == (2, 5, "memory")


def test_a_lost_nodes_pieces_come_from_a_peer_onto_fewer_nodes_and_then_more(cluster):
    a, b, c = start(cluster, 3, "2:3", *EVERY_STEP)
    train(cluster, 1)

    b.kill()
    train(cluster, 2)
    a.kill()
    wait_for_state(c, "waiting")
    others = [cluster.add_node("2:3", *EVERY_STEP, conf=TOGETHER, script=learner()) for _ in "de"]
    train(cluster, 3)

    finish(cluster, c, *others)
    assert c.stderr.count("from memory") == 2 and "Traceback" not in c.stderr
    for before, after in [(1, 2), (2, 3)]:
        assert steps_done(cluster, after)[0] >= steps_done(cluster, before)[-1] - 1


def test_a_kill_in_the_middle_of_a_snapshot_leaves_the_one_before(cluster):
    # Rank 0 has all of its part of step 5 in place, and rank 1 only the first tensor.
    die_at_the_second_copy = """
def copy_and_die(*arguments, copy=np.copyto):
    np.copyto = lambda *_: (wait_for_rank_0(), die())
    copy(*arguments)
def wait_for_rank_0():
    while not os.path.exists("sealed"): time.sleep(0.01)
if at(1, 4): np.copyto = copy_and_die
"""
    script = learner(
        settings="total = 7",
        before="state['more'] = Sharded(moments.copy(), pattern.shape, layout)",
        early="at(0, 5) and Path('sealed').touch()",
        late=die_at_the_second_copy,
    )

    node = cluster.run("--nproc-per-node", 2, "--max-restarts", 1, *EVERY_STEP, *script)

    assert "resuming at step 4, from memory" in node.stderr


@pytest.mark.long
def test_two_replicas_ride_out_the_loss_of_two_nodes_at_once(cluster):
    a, b, c = start(cluster, 3, "1:3", *EVERY_STEP, "--snapshot-replicas", 2)
    train(cluster, 1)

    kill_together(b, c)

    resume_alone(a)
    finish(cluster, a)


@pytest.mark.parametrize("has_folder", [True, False])
def test_if_the_survivors_lack_pieces_all_fall_back_to_a_checkpoint_or_stop(cluster, has_folder):
    flags = [*EVERY_STEP, "--snapshot-replicas", 0]
    flags += ["--checkpoint-dir", "saved", "--checkpoint-every", 4] * has_folder
    a, b = start(cluster, 2, "1:2", *flags, early=STAND_STILL)
    a.wait_for("hanging")
    b.wait_for("hanging")
    if has_folder:
        saved = cluster.folder / "saved" / "step-000004-gen-1"
        cluster.wait_until(saved.exists, "a checkpoint", recheck=0.02)

    b.kill()

    lost = "the nodes that are left do not hold all of the state of step 5, "
    if has_folder:
        a.wait_for(f"{lost}so all ranks fall back to step 4, from {saved}")
        finish(cluster, a)
    else:
        assert a.wait() == 1
        assert f"the job failed: {lost}and there is no checkpoint to fall back on" in a.stderr
        assert "Traceback" not in a.stderr and "generation 3" not in a.stderr
        assert steps_done(cluster, 2) == []


def test_a_job_whose_every_member_was_replaced_does_not_start_again_from_step_0(cluster):
    first = cluster.add_node("1:2", "--grow-interval=never", script=learner())
    train(cluster, 1)
    spare = cluster.add_node("1:2", "--grow-interval=never", script=learner())
    wait_for_state(spare, "spare")

    first.signal(signal.SIGTERM)

    first.wait_for("with no --checkpoint-dir the state goes with them")
    assert spare.wait() == 1
    assert "do not hold all of the state, and there is no checkpoint" in spare.stderr


def test_what_every_node_holds_is_kept_once_on_each_and_sent_to_none(cluster):
    flags = ("--nproc-per-node", 2, *EVERY_STEP)
    settings = f"{LARGE}; is_sharded = False"
    a, b, c = start(cluster, 3, "1:3", *flags, settings=settings, early=STAND_STILL)
    a.wait_for("hanging")

    # Two snapshots of two tensors, and each local rank has taken one of them.
    large = [size // LARGE_BYTES for size in snapshot_buffers(a) if size > LARGE_BYTES / 4]
    assert large == [1] * 4
    kill_together(b, c)

    assert resume_alone(a, workers=2)["step"] in (5, 6)
    finish(cluster, a)


def test_copies_go_behind_the_token_and_tls(cluster, tmp_path):
    ours = Certificates(tmp_path / "ours")
    flags = ["--tls-ca", ours.ca, "--tls-cert", ours.cert, "--tls-key", ours.key, "--tls-mutual"]
    flags += ["--token-file", cluster.write("token", "open sesame"), *EVERY_STEP]
    tell_peer = "rank == 1 == index and print('agent=', json.dumps(job._loops._context.peers[1]))"
    a, b = start(cluster, 2, "1:2", *flags, settings="import json", early=tell_peer)
    train(cluster, 1)
    peer = AgentAddress(*json.loads(b.wait_for("agent= (.*)\n")[1]))
    assert peer.port == snapshot_port(b)

    def ask(token="open sesame", tls=Tls(ours.ca, ours.cert, ours.key), id=peer.id):  # noqa: B008
        channel = Channel.to_peer(peer._replace(id=id), Security(token, tls))
        with channel.connection.socket:
            return channel.call(GetInventory(), Inventory)

    assert ask().agent == peer
    for wrong in ({"token": "open barley"}, {"token": None}, {"id": "another"}):
        with pytest.raises(RpcRefusedError):
            ask(**wrong)
    for tls in (None, Tls(ours.ca)):
        with pytest.raises(OSError):
            ask(tls=tls)
    with socket.create_connection(("127.0.0.1", peer.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")

    a.kill()
    b.wait_for_event("resume", source="memory")
    finish(cluster, b)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_training_error_is_shown_as_its_message_and_spends_no_restart(cluster, method):
    script = learner(before="state['rank'] = rank")

    flags = ("--nproc-per-node", 2, "--max-restarts", 3, "--start-method", method)
    node = cluster.run(*flags, *script, code=1)

    assert re.search("elastic-run: the job failed: rank differs between .*PerRank", node.stderr)
    assert "Traceback" not in node.stderr and "generation 2" not in node.stderr


@pytest.mark.parametrize("generations", [8, 100])
@pytest.mark.long_except("8")
def test_the_agent_does_not_grow_with_the_generations(cluster, generations):
    def usage(node):
        agent = psutil.Process(node.pid)
        held = snapshot_buffers(node)
        return agent.num_threads(), agent.num_fds(), sum(held), agent.memory_info().rss

    late = f"""
if rank == 1 and index == 4 * job.generation:
    if job.generation in (4, {generations}):
        print("measure", job.generation)
        while not os.path.exists(f"measured-{{job.generation}}"): time.sleep(0.01)
    job.generation == {generations} or die()
"""
    flags = (*EVERY_STEP, "--max-restarts", generations)
    nodes = start(cluster, 2, "2", *flags, settings=f"{LARGE}; step_time = 0", late=late)
    measured = []
    for generation in (4, generations):
        cluster.wait_until(
            lambda: f"measure {generation}\n" in nodes[1].stdout,  # noqa: B023
            f"generation {generation}",
        )
        measured.append(usage(nodes[0]))
        assert "numpy" not in Path(f"/proc/{nodes[0].pid}/maps").read_text()
        (cluster.folder / f"measured-{generation}").touch()

    finish(cluster, *nodes)
    # A copy may be on its way, and a pool of threads may not have filled.
    leeway = (3, 4, LARGE_BYTES, 4 * LARGE_BYTES)
    assert all(b <= a + more for a, b, more in zip(*measured, leeway, strict=True)), measured
