"""Which of the manual's blocks are run. Links, files and flags are checked on every page.

A page is run only once it is listed, since a recipe may call a scheduler or a cloud.
"""

RUN = [
    "README.md",
    "tutorial.md",
    "torchrun.md",
    "paddle-launch.md",
    "training.md",
    "recovery.md",
    "epochs.md",
    "steering.md",
    "streams.md",
    "compiling.md",
    "hugging-face.md",
    "parallelism.md",
    "paddle.md",
    "checkpoints.md",
    "converting.md",
    "troubleshooting.md",
    "daemon.md",
    "etcd.md",
    "security.md",
    "launcher.md",
    "collectives.md",
    "formats.md",
]

# Only with --long, for their cost.
LONG = ["compiling.md"]

# A page, a phrase of the blocks that are not run ("" for all), and why. The real parsers still
# read their commands.
NOT_RUN = {
    (
        "README.md",
        "make demo",
    ): "CI is `make test`; tests/e2e/training/test_training.py runs the demo",
    ("tutorial.md", "pip install"): "tests/project/test_packaging.py installs the package",
    ("versions.md", "--version"): "it starts no job; tests/stacks/test_launcher.py runs it",
    **{
        (
            "hugging-face.md",
            phrase,
        ): "tests/integration/hugging_face/test_recipes.py runs it through a kill"
        for phrase in ("resume_from_checkpoint", "save_state", "lightning.", "accelerator.scaler")
    },
    ("performance.md", "make bench"): "tests/project/test_benchmarks.py runs small benchmarks",
    ("launcher.md", "[FLAGS]"): "it is a synopsis",
    ("collectives.md", "make test-gpu"): "it needs a GPU",
    (
        "troubleshooting.md",
        "--check",
    ): "it is a transcript; tests/e2e/launcher/test_check.py runs the command",
    ("daemon.md", "systemctl"): "tests/e2e/schedulers/test_systemd.py runs the unit's command",
    ("failover.md", ""): "tests/e2e/rendezvous/test_failover.py runs the command as it is printed",
    ("etcd.md", "etcdctl"): "tests/e2e/rendezvous/test_etcd.py runs it on an etcd that is full",
    ("gpus.md", ""): "it needs GPUs; tests/integration/devices/ runs jobs on a test device",
    ("slurm.md", ""): "tests/e2e/schedulers/test_slurm.py submits it to a real Slurm",
    ("kubernetes.md", ""): "it needs a cluster; tests/e2e/schedulers/ runs the manifests' commands",
    ("spot.md", ""): "tests/e2e/schedulers/test_spot.py runs the recipes against a stand-in",
}

# Flags that a page's prose names, and that are another program's, as {"page.md": ["--flag"]}.
FOREIGN_FLAGS = {
    "slurm.md": ["--no-kill", "--signal", "--mem"],
    "etcd.md": ["--auto-compaction-retention"],
    "checkpoints.md": ["--allow-delete", "--allow-overwrite"],
}
