"""What reaches the console and the log files."""

import os
import re
import signal
import subprocess
import termios

from tests.support.cluster import PUPPET, read_events

CHATTY = """
    import os, sys
    rank = os.environ["RANK"]
    print(f"apple {rank}"); print(f"pear {rank}"); print(f"warning {rank}", file=sys.stderr)
"""


def log_files(folder):
    (run,) = folder.iterdir()
    return {str(path.relative_to(run)): path.read_text() for path in run.rglob("*.log")}


def test_lines_stay_whole_however_workers_write_them(cluster):
    script = """
        import os
        for line in range(300):
            for _ in range(30):
                os.write(1, os.environ["RANK"].encode() * 10)
            os.write(1, b"\\n")
        os.write(1, b"no newline \\xff")
    """
    flags = ["--local-nodes=2", "--nproc-per-node=2"]

    node = cluster.run(*flags, cluster.write("train.py", script))

    whole = [f"[rank{rank}]: {str(rank) * 300}" for rank in range(4)] * 300
    last = [f"[rank{rank}]: no newline �" for rank in range(4)]
    assert sorted(node.stdout.splitlines()) == sorted(whole + last)


def test_a_progress_bar_shows_while_it_moves(cluster):
    node = cluster.launch(PUPPET)
    worker = cluster.wait_for_generation(1).workers[0]

    worker.do("import tqdm; bar = tqdm.tqdm(total=2, mininterval=0); bar.update()")
    node.wait_for(r"\r\[rank0\]:  50%")
    worker.do("bar.update(); bar.close(); sys.exit()")

    assert node.wait() == 0
    assert node.stderr.count("\n") == 1
    assert node.stderr.rpartition("\r")[2].startswith("[rank0]: 100%")


def test_on_a_terminal_workers_have_one_that_leaves_room_for_the_prefix(cluster):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        cluster.launch(PUPPET, stdout=terminal)
        worker = cluster.wait_for_generation(1).workers[0]

        assert worker.ask("[os.get_terminal_size(1).columns, os.isatty(2)]") == [91, False]
        worker.do("print('(Pdb) ', end='')")
        assert screen.read(100) == b"[rank0]: (Pdb) "


def test_log_dir_has_a_file_for_each_rank_and_stream(cluster):
    flags = ["--nproc-per-node=2", "--log-dir=logs", "--rdzv-id=../../escape/$(id)"]

    node = cluster.run(*flags, cluster.write("train.py", CHATTY))

    assert log_files(cluster.folder / "logs") == {
        "generation_1/rank_0/stdout.log": "apple 0\npear 0\n",
        "generation_1/rank_0/stderr.log": "warning 0\n",
        "generation_1/rank_1/stdout.log": "apple 1\npear 1\n",
        "generation_1/rank_1/stderr.log": "warning 1\n",
    }
    assert len(node.output.splitlines()) == 6


def test_redirects_tee_and_filters(cluster):
    flags = ["--nproc-per-node=3", "--log-dir=logs", "-r", "3", "-t", "1:1,2:3"]
    flags += ["--local-ranks-filter=0,1", "--duplicate-stdout-filters=pear 1,plum"]
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${local_rank} "}

    node = cluster.run(*flags, "--role=trainer", cluster.write("train.py", CHATTY), env=env)

    assert node.output == "trainer/1 apple 1\ntrainer/1 pear 1\n"
    files = log_files(cluster.folder / "logs")
    assert files["generation_1/filtered_stdout.log"] == "trainer/1 pear 1\n"
    assert files["generation_1/rank_2/stdout.log"] == "apple 2\npear 2\n"


def test_redirects_without_log_dir_say_where_the_files_are(cluster):
    env = {"TMPDIR": str(cluster.folder)}

    node = cluster.run("--redirects=1", cluster.write("train.py", CHATTY), env=env)

    folder = cluster.folder / re.search(r"log files are in (\S+);", node.stderr)[1]
    assert log_files(folder) == {"generation_1/rank_0/stdout.log": "apple 0\npear 0\n"}
    assert node.stdout == ""


def test_a_full_disk_costs_the_event_log_and_not_the_job(cluster):
    node = cluster.run("--events=/dev/full", cluster.write("train.py", CHATTY))

    assert node.stderr.count("cannot write /dev/full: No space left on device") == 1


def test_a_reader_that_stalls_costs_no_heartbeat_and_no_line(cluster):
    source, sink = os.pipe()
    with open(source, "rb") as reader:
        with open(sink, "wb") as writer:
            stalled = cluster.add_node("2", conf="heartbeat_timeout=2", stdout=writer)
        other = cluster.add_node("2", conf="heartbeat_timeout=2")
        first = cluster.wait_for_generation(1)

        first.on(stalled)[0].do("[print('x' * 999) for _ in range(5000)]; sys.exit()")
        # The stall is the fault here, and has to outlast the heartbeat timeout.
        first.on(other)[0].run("import time; time.sleep(3)")
        first.on(other)[0].do("sys.exit()")

        assert reader.read().count(b"x" * 999 + b"\n") == 5000
    assert [stalled.wait(), other.wait()] == [0, 0]
    assert len(cluster.workers) == 2


def test_a_reader_that_stalls_holds_up_no_file_and_lost_output_is_named(cluster):
    source, sink = os.pipe()
    with open(source, "rb"), open(sink, "wb") as writer:
        node = cluster.launch("--max-restarts=1", "--events=events", PUPPET, stdout=writer)
        worker = cluster.wait_for_generation(1).workers[0]
        worker.do("[print('x' * 999) for _ in range(200)]; sys.exit(1)")
        cluster.wait_until(
            lambda: any(e.get("generation") == 2 for e in read_events(cluster.folder / "events")),
            "the event of generation 2",
            recheck=0.02,
        )
        cluster.wait_for_generation(2)

        node.signal(signal.SIGTERM)

        assert node.wait() == 143
    assert "bytes of output are lost" in node.stderr


def test_a_reader_that_goes_away_does_not_stop_the_job(cluster):
    source, sink = os.pipe()
    os.close(source)
    script = cluster.write("train.py", "[print(i) for i in range(100000)]; open('done', 'w')")

    with open(sink, "wb") as writer:
        cluster.run(script, stdout=writer, stderr=subprocess.STDOUT)

    assert (cluster.folder / "done").exists()
