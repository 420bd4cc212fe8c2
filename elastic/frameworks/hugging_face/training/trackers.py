"""Gives a training one run in each tracker of `report_to`, however often its processes restart.

Each tracker is reached through the arguments and variables that it documents, and is left alone if
the script has chosen its run.
"""

import contextlib
import functools
import hashlib
import importlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from elastic.frameworks.hugging_face.patching import patched, patched_class
from elastic.runtime.job import Job

# A restarted script asks for its runs in the same order.
_run_numbers = itertools.count(1)
_RUN_TAG = "elastic.run_id"
# The `logging_dir` that transformers 4.57 makes up.
_DATED_FOLDER = re.compile(r"runs[/\\]\w+\d\d_\d\d-\d\d-\d\d_[^/\\]*$")


class TrackerRuns:
    """Stands in for a trainer's `CallbackHandler.call_event`, on rank 0."""

    def __init__(self, handler: CallbackHandler, job: Job) -> None:
        self._handler = handler
        self._call_event: Callable[..., TrainerControl] = handler.call_event
        self._job = job
        self._name: str | None = None
        self._has_trained = False
        self._is_training = False
        self._writer: Any = None
        self._has_mlflow_run = False
        # MLflow removes the variable once it has used it.
        self._is_mlflow_run_chosen = "MLFLOW_RUN_ID" in os.environ

    def __call__(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: TrainingArguments,
    ) -> TrainerControl:
        if event == "on_train_begin":
            # Each train() counts its steps from 0, so it has a run of its own.
            if self._has_trained:
                self._name = None
            self._has_trained = True
            self._is_training = True
        with contextlib.ExitStack() as stack:
            if event in ("on_train_begin", "on_log"):
                self._choose_runs(stack, args, state, is_start=event == "on_train_begin")
            control = self._call_event(event, args, state, control, **kwargs)
        if event == "on_train_end":
            self._is_training = False
        if self._has_mlflow_run and not self._is_training:
            self._has_mlflow_run = False
            importlib.import_module("mlflow").end_run()
        return control

    def _choose_runs(
        self,
        stack: contextlib.ExitStack,
        args: TrainingArguments,
        state: TrainerState,
        *,
        is_start: bool,
    ) -> None:
        """Steers each tracker to our run, until the stack closes."""
        tensorboard = self._find("TensorBoardCallback")
        if tensorboard:
            self._open_tensorboard(tensorboard, args, state, is_start=is_start)
        if self._find("WandbCallback"):
            stack.enter_context(self._naming_wandb_run())
        if self._find("MLflowCallback"):
            stack.enter_context(self._opening_mlflow_run(args))
        if self._find("ClearMLCallback"):
            stack.enter_context(self._continuing_clearml_task())
        if self._find("TrackioCallback"):
            stack.enter_context(patched(args, run_name=args.run_name or self._run_name()))
        for name, value in self._variables_to_resume(state).items():
            if name not in os.environ:
                stack.enter_context(_setting_variable(name, value))

    def _find(self, name: str) -> Any:
        """Returns the callback by its class's name. Importing the integrations can be slow."""
        for callback in self._handler.callbacks:
            if any(kind.__name__ == name for kind in type(callback).__mro__):
                return callback
        return None

    def _run_name(self) -> str:
        if self._name is None:
            number = next(_run_numbers)
            name = re.sub(r"[^\w.-]", "-", self._job.run_id)
            self._name = name if number == 1 else f"{name}-{number}"
        return self._name

    def _variables_to_resume(self, state: TrainerState) -> dict[str, str]:
        """Returns the environment for the trackers that take their run from there."""
        variables = {}
        # Older releases of SwanLab resume only online, and take no other form of id.
        is_online = os.environ.get("SWANLAB_MODE", "cloud") in ("cloud", "online")
        may_resume = is_online and os.environ.get("SWANLAB_RESUME") != "never"
        if self._find("SwanLabCallback") and may_resume:
            variables["SWANLAB_RUN_ID"] = self._hashed_name(length=21)
            variables["SWANLAB_RESUME"] = "allow"
        if self._find("CometCallback"):
            is_new = "create" in (os.environ.get("COMET_MODE"), os.environ.get("COMET_START_MODE"))
            # Another key would end the experiment that is running.
            if not is_new and importlib.import_module("comet_ml").get_running_experiment() is None:
                variables["COMET_EXPERIMENT_KEY"] = self._hashed_name(length=32)
        if self._find("NeptuneCallback"):
            variables["NEPTUNE_CUSTOM_RUN_ID"] = self._hashed_name(length=32)
        # It has one folder, which it empties unless it resumes.
        if self._find("DVCLiveCallback") and (state.global_step > 0 or self._job.generation > 1):
            variables["DVCLIVE_RESUME"] = "true"
        return variables

    def _hashed_name(self, length: int) -> str:
        return hashlib.sha256(self._run_name().encode()).hexdigest()[:length]

    def _open_tensorboard(
        self, callback: Any, args: TrainingArguments, state: TrainerState, *, is_start: bool
    ) -> None:
        """Gives the callback a writer in the run's folder, unless it has one."""
        if is_start and self._writer is not None and callback.tb_writer is self._writer:
            # An evaluation has opened it, before the step was known.
            callback.tb_writer.close()
            callback.tb_writer = None
        if callback.tb_writer is not None:
            return
        chosen = getattr(callback, "logging_dir", None) or getattr(args, "logging_dir", None)
        own = os.path.join(str(args.output_dir), "runs", self._run_name())
        is_own = not chosen or _DATED_FOLDER.search(chosen)
        # It hides what is done again. In the script's folder it could hide an earlier train() too.
        purges = is_start and state.global_step > 0 and is_own
        writer_type = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = callback.tb_writer = writer_type(
            log_dir=own if is_own else chosen, purge_step=state.global_step + 1 if purges else None
        )

    def _naming_wandb_run(self) -> contextlib.AbstractContextManager[None]:
        """Names it by arguments: W&B reads its variables only until the script has logged in."""
        wandb = importlib.import_module("wandb")
        if wandb.run is not None or os.environ.keys() & {"WANDB_RESUME_FROM", "WANDB_FORK_FROM"}:
            return contextlib.nullcontext()
        settings = {}
        if "WANDB_RUN_ID" not in os.environ:
            settings["id"] = self._run_name()
        if "WANDB_RESUME" not in os.environ:
            settings["resume"] = "allow"
        return patched(wandb, init=functools.partial(wandb.init, **settings))

    def _continuing_clearml_task(self) -> contextlib.AbstractContextManager[None]:
        """Finds the task by a tag, if the callback starts one. ClearML makes up its id itself."""
        task_type = importlib.import_module("clearml").Task
        if task_type.current_task() or not task_type.running_locally():
            return contextlib.nullcontext()
        init = task_type.init

        def init_or_continue(**settings: Any) -> Any:
            tags = [f"{_RUN_TAG}={self._run_name()}"]
            found = [] if task_type.is_offline() else task_type.query_tasks(tags=tags)
            # 0 continues it with no offset to the steps. True would add the last one to each.
            if found:
                return init(**settings | {"reuse_last_task_id": found[0], "continue_last_task": 0})
            return init(**settings | {"reuse_last_task_id": False, "tags": tags})

        return patched_class(task_type, init=init_or_continue)

    @contextlib.contextmanager
    def _opening_mlflow_run(self, args: TrainingArguments) -> Iterator[None]:
        """Starts or continues the run with our tag. MLflow makes up a run's id itself."""
        mlflow = importlib.import_module("mlflow")
        is_chosen = self._is_mlflow_run_chosen or "MLFLOW_RUN_ID" in os.environ
        if is_chosen or "MLFLOW_NESTED_RUN" in os.environ or mlflow.active_run():
            yield
            return
        experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if experiment:
            mlflow.set_experiment(experiment)
        name = self._run_name()
        found = mlflow.search_runs(
            filter_string=f"tags.`{_RUN_TAG}` = '{name}'", max_results=1, output_format="list"
        )
        if found:
            mlflow.start_run(run_id=found[0].info.run_id)
        else:
            mlflow.start_run(run_name=args.run_name, tags={_RUN_TAG: name})
        self._has_mlflow_run = True
        with contextlib.ExitStack() as stack:
            # It takes each parameter once, and some of Trainer's differ with the job's size.
            if found and found[0].data.params:
                stack.enter_context(_setting_variable("MLFLOW_MAX_LOG_PARAMS", "0"))
            yield


@contextlib.contextmanager
def _setting_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
