"""A training that is killed is one run in each tracker of `report_to`."""

import importlib.util
import json

import pytest

from tests.integration.hugging_face.outcomes import HERE, run_plain

pytestmark = pytest.mark.long
SCRIPT = """
    import os, signal, sys
    from tuning import GENERATION, TrainerCallback, lora, trainer_of

    class Killer(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if (GENERATION, state.global_step) == (1, 4):
                os.kill(os.getpid(), signal.SIGKILL)

    settings = {"report_to": sys.argv[1], "max_steps": 6, "logging_steps": 1}
    trainer = trainer_of(lora(), "out", True, given={"callbacks": [Killer()]}, **settings)
    trainer.evaluate()
    trainer.train()
"""
READ_MLFLOW = """
    import json, mlflow
    client = mlflow.MlflowClient()
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
    histories = [client.get_metric_history(run.info.run_id, "loss") for run in runs]
    print(json.dumps([sorted({point.step for point in history}) for history in histories]))
"""
# Its tasks are files, each named by its id and holding its tags.
CLEARML = """
    import pathlib, uuid

    class Task:
        current_task = is_offline = staticmethod(lambda: None)
        running_locally = staticmethod(lambda: True)

        @classmethod
        def query_tasks(cls, tags):
            files = pathlib.Path().glob("*.task")
            return [file.stem for file in files if file.read_text() == str(tags)]

        @classmethod
        def init(cls, task_name, tags=None, reuse_last_task_id=True, continue_last_task=False):
            if continue_last_task is not False:
                assert continue_last_task == 0
                return reuse_last_task_id
            task_id = uuid.uuid4().hex
            pathlib.Path(f"{task_id}.task").write_text(str(tags))
            return task_id
"""
# No tracker may reach out of this machine.
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_TRACKING_URI": "mlruns",
    "DO_NOT_TRACK": "true",
}


def train_through_a_kill(cluster, tracker, **env):
    if not importlib.util.find_spec(tracker):
        pytest.skip(f"{tracker} is not installed")
    folders = ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    env = HERE | OFFLINE | dict.fromkeys(folders, str(cluster.folder)) | env
    flags = ("--max-restarts", 1, "--snapshot-every", 10**6)
    node = cluster.run(*flags, cluster.write("train.py", SCRIPT), tracker, env=env)
    assert "resuming at step 1" in node.stderr


def test_tensorboard_shows_each_step_once(cluster):
    train_through_a_kill(cluster, "tensorboard")

    (run,) = (cluster.folder / "out" / "runs").iterdir()
    # Late, since the other stacks collect this file and have no TensorBoard.
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    points = EventAccumulator(str(run)).Reload().Scalars("train/loss")
    assert [point.step for point in points] == [1, 2, 3, 4, 5, 6]


def test_a_folder_that_the_script_has_chosen_is_kept(cluster):
    train_through_a_kill(cluster, "tensorboard", TENSORBOARD_LOGGING_DIR="chosen")

    assert list((cluster.folder / "chosen").iterdir())
    assert not (cluster.folder / "out" / "runs").exists()


def test_weights_and_biases_has_one_id(cluster):
    train_through_a_kill(cluster, "wandb")

    parts = [file.name for file in cluster.folder.glob("wandb/offline-run-*/*.wandb")]
    assert len(parts) == 2 and len(set(parts)) == 1


@pytest.mark.parametrize(
    ("callback", "setting"),
    [
        ("SwanLabCallback", "os.environ['SWANLAB_RUN_ID'] + os.environ['SWANLAB_RESUME']"),
        ("CometCallback", "os.environ['COMET_EXPERIMENT_KEY']"),
        ("NeptuneCallback", "os.environ['NEPTUNE_CUSTOM_RUN_ID']"),
        ("ClearMLCallback", "__import__('clearml').Task.init(task_name='Trainer')"),
        ("TrackioCallback", "args.run_name + ''"),
        ("DVCLiveCallback", "os.environ.get('DVCLIVE_RESUME') == (None, 'true')[GENERATION - 1]"),
    ],
)
def test_the_other_trackers_are_told_to_go_on_with_one_run(cluster, callback, setting):
    """With stand-ins for transformers' callbacks, most of which would need an account."""
    stand_in = f"""
    class {callback}(Killer):
        def on_train_begin(self, args, *_, **__):
            with open("runs", "a") as file:
                print({setting}, file=file)

    settings ="""
    script = SCRIPT.replace("\n    settings =", stand_in).replace("[Killer()]", f"[{callback}()]")
    cluster.write("comet_ml.py", "def get_running_experiment(): return None")
    cluster.write("clearml.py", CLEARML)

    cluster.run("--max-restarts", 1, cluster.write("train.py", script), "none", env=HERE)

    first, second = (cluster.folder / "runs").read_text().split()
    assert first == second != "False"


def test_mlflow_has_one_run(cluster):
    train_through_a_kill(cluster, "mlflow", MLFLOW_EXPERIMENT_NAME="tuning")

    reader = run_plain(cluster, cluster.write("read.py", READ_MLFLOW), env=OFFLINE)
    assert json.loads(reader.stdout) == [[1, 2, 3, 4, 5, 6]]
