import pytest

from elastic import cgroups

V2 = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
HYBRID = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "38 36 0:34 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "39 36 0:35 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "40 36 0:36 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
HYBRID_MEMBERSHIP = "4:memory:/job\n3:cpuset:/other\n2:cpu,cpuacct:/job/step\n0::/user\n"


@pytest.fixture
def machine(tmp_path):
    def build(membership, mounts, files, vmstat="pgfault 9\noom_kill 70\n"):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files |= {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}
        for name, text in (files | {"proc/vmstat": vmstat}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, errors="surrogateescape")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("own", "parent", "quota"),
    [
        ("250000 100000", "max 100000", 2.5),
        ("max 100000", "100000 50000", 2),
        ("800000 100000", "300000 100000", 3),
        ("max 100000", "max 100000", None),
        ("1000 0", "nonsense", None),
    ],
)
def test_the_tightest_v2_quota_on_the_way_up_counts(machine, own, parent, quota):
    files = {"pod/app/cpu.max": f"{own}\n", "pod/cpu.max": f"{parent}\n", "b/cpu.max": "1 100\n"}
    assert cgroups.cpu_quota(root=machine("0::/pod/app\n", V2, files)) == quota


def test_a_v1_quota_counts_beside_an_empty_v2_hierarchy(machine):
    files = {
        "cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1\n",
        "cpu,cpuacct/job/step/cpu.cfs_period_us": "100000\n",
        "cpu,cpuacct/job/cpu.cfs_quota_us": "400000\n",
        "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
    }
    assert cgroups.cpu_quota(root=machine(HYBRID_MEMBERSHIP, HYBRID, files)) == 4


@pytest.mark.parametrize(
    ("path", "top", "quota"),
    [
        ("/docker/abc", "/docker/abc", 3),
        ("/docker/abc/inner", "/docker/abc", 2),
        ("/a b:c/inner", r"/a\040b:c", 2),
        ("/", "/docker/abc", 3),
        ("/docker/abcd/inner", "/docker/abc", 3),
        ("/docker/abc", "/", 3),
        ("/../outside", "/", 3),
    ],
)
def test_a_container_finds_its_cgroup_whatever_the_top_of_its_mount(machine, path, top, quota):
    mounts = f"30 23 0:26 {top} /sys/fs/cgroup ro - cgroup2 cgroup rw\n"
    files = {"cpu.max": "300 100\n", "inner/cpu.max": "200 100\n", "../outside/cpu.max": "1 1\n"}
    assert cgroups.cpu_quota(root=machine(f"0::{path}\n", mounts, files)) == quota


def test_oom_kills_come_from_the_nearest_v2_counter(machine):
    events = "oom 5\noom_kill {}\noom_group_kill 9\n"
    root = machine("0::/pod/app\n", V2, {"pod/memory.events": events.format(4)})
    assert cgroups.oom_kills(root=root) == 4
    machine("0::/pod/app\n", V2, {"pod/app/memory.events": events.format(0)})
    assert cgroups.oom_kills(root=root) == 0


def test_oom_kills_on_v1(machine):
    files = {"memory/job/memory.oom_control": "oom_kill_disable 1\nunder_oom 0\noom_kill 2\n"}
    assert cgroups.oom_kills(root=machine(HYBRID_MEMBERSHIP, HYBRID, files)) == 2


def test_oom_kills_fall_back_to_the_whole_machine(machine):
    files = {"memory/job/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\n"}
    assert cgroups.oom_kills(root=machine(HYBRID_MEMBERSHIP, HYBRID, files)) == 70


@pytest.mark.parametrize("junk", ["", "cgroup - cgroup2\n", "0::/\udcff\0\n", "oom_kill many\n"])
@pytest.mark.parametrize("mounted", [False, True])
def test_unreadable_files_mean_no_limit_and_no_kills(machine, junk, mounted):
    root = machine(junk, V2 if mounted else junk, {"memory.events": junk}, vmstat=junk)
    assert (cgroups.cpu_quota(root=root), cgroups.oom_kills(root=root)) == (None, 0)


def test_a_machine_without_proc_has_no_limit_and_no_kills(tmp_path):
    assert (cgroups.cpu_quota(root=tmp_path), cgroups.oom_kills(root=tmp_path)) == (None, 0)


def test_spare_memory_is_the_tightest_limit_less_what_cannot_be_reclaimed(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 2000 kB\nMemAvailable:    1100 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "proc/self/mountinfo": "1 0 0:1 / /sys rw - cgroup2 cgroup2 rw\n",
        "sys/job/memory.max": "max\n",
        "sys/job/memory.current": "900\n",
        "sys/job/memory.stat": "shmem 500\ninactive_file 100\nactive_file 20\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.spare_memory(root=tmp_path) == 1000 * 1024

    (tmp_path / "sys/job/memory.max").write_text("1000\n")
    assert cgroups.spare_memory(root=tmp_path) == 950 - 900 + 120
