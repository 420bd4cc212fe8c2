"""Tells the user, and `--events`, what happens to the job. It is quiet until something does."""

import json
import shlex
from pathlib import Path

from elastic.formatting import count, seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.errors import ERROR_PREFIX
from elastic.launcher.output.console import Console
from elastic.launcher.output.events import EventLog, ProgressEvents
from elastic.mesh import MeshSpec
from elastic.rendezvous.coordinator.generation import describe_exit
from elastic.rendezvous.protocol.messages import (
    STOP_ORDER,
    Directive,
    Failure,
    Generation,
    JobEvent,
    JobState,
    Outcome,
)


class StatusReporter:
    """Turns the coordinator's messages and the agent's own findings into lines and events."""

    def __init__(self, config: LaunchConfig, node_name: str, console: Console) -> None:
        self._config = config
        self._node_name = node_name
        self._console = console
        self._events: EventLog | None = None
        if config.flags.events:
            self._events = EventLog(config.flags.events, config.rendezvous.job, console)
        self._progress: ProgressEvents | None = None
        self._last_directive = Directive(JobState(run=""))
        self._last_failure: Failure | None = None
        # What we last said was wrong with the coordinator, while it still is.
        self._coordinator_problem: str | None = None
        self._said_keys: set[str] = set()
        self._own_leave_message = ""

    # From the coordinator

    def on_directive(self, directive: Directive, location: str) -> None:
        """Says what has changed since the last directive. `location` is its coordinator's."""
        previous = self._last_directive
        self._last_directive = directive
        record = directive.record
        if self._coordinator_problem is not None and previous.record.run:
            self._console.say("the coordinator is back")
        self._coordinator_problem = None

        generation = record.generation
        if generation and not record.settled:
            if record.halt == STOP_ORDER:
                self._say_stop_order(record)
            elif record.halt:
                self._say_once(f"{generation.ticket}/{record.halt.reason}", record.halt.reason)
            elif generation != previous.record.generation:
                self._announce(generation, record, is_first=previous.record.generation is None)
        wait = directive.wait
        if wait and wait != previous.wait:
            job = self._config.rendezvous.job
            waiting = f"{wait.reason} (job {job}, for up to {self._join_timeout()})"
            if wait.lacks_quorum:
                command = ["elastic-rendezvous", "force-quorum", f"--endpoint={location}"]
                command += ["--", job] if job.startswith("-") else [job]
                self._console.say(
                    f"{waiting}. If you know that they are down, go on with: {shlex.join(command)}"
                )
            elif wait.short_of_nodes:
                self._console.say(waiting)
            elif directive.assignment is None:
                self.say_about_node(f"is {wait.reason}")
        if record.outcome:
            self.write_event("end", f"{record.run}/end", {"outcome": record.outcome.name.lower()})

    def on_job_event(self, event: JobEvent) -> None:
        """Writes the event, and says it if it is a failure or the coordinator wants it said."""
        if self._events:
            self._events.write_job_event(event)
        if event.failure is None:
            if event.loud:
                self._say_once(event.id, event.reason)
            return
        self._last_failure = event.failure
        # One that no restart can cure ends the job, and `job_ended` shows it.
        if not event.failure.lasting:
            text = _describe(event.failure)
            if event.followers:
                text += f"\n{event.followers} failed after it"
            self._say_once(event.id, text)

    def job_ended(self, record: JobState) -> None:
        """Says why the job has ended, unless it has finished."""
        if record.outcome is Outcome.STOPPED:
            self._say_stop_order(record)
        if record.outcome is not Outcome.FAILED:
            return
        failure = self._last_failure
        cause = record.halt.reason if record.halt else "a worker failed"
        limit = self._config.spec.max_restarts
        if failure and failure.lasting:
            why = failure.traceback
        elif limit:
            why = f"{cause}, and --max-restarts {limit} is spent."
        else:
            why = f"{cause}, and --max-restarts is 0."
        self._console.say(f"the job failed: {why}", ERROR_PREFIX)
        if failure:
            self._write_error_file(cause, failure)

    # From this node

    def workers_started(self, generation: Generation, page_variable: str) -> None:
        """Begins the `progress` events, from the first worker's page."""
        if self._events:
            self._progress = ProgressEvents(self._events, generation, page_variable)

    def workers_ended(self) -> None:
        """Writes the generation's final `progress` event."""
        if self._progress:
            self._progress.close()
            self._progress = None

    def coordinator_unreachable(self, why: str, *, workers_run_on: bool) -> None:
        """Says, once for each reason, that the coordinator cannot be reached."""
        problem = f"cannot reach the coordinator at {self._config.rendezvous.endpoint}: {why}"
        meanwhile = f"the workers run on for up to {seconds(self._config.spec.unattended_limit)}"
        self._say_coordinator_problem(problem, meanwhile if workers_run_on else None)

    def coordinator_stalled(self, why: str, *, workers_run_on: bool) -> None:
        """Says, once for each reason, that the coordinator answers but cannot go on."""
        self._say_coordinator_problem(why, "the workers run on" if workers_run_on else None)

    def killed_while_frozen(self, ticket: str) -> None:
        """Says that the reaper has killed that generation's workers."""
        text = "this launcher was frozen past the grace period, so its workers were killed"
        self._say_once(f"{ticket}/overdue", text)

    def leaving(self, why: str) -> None:
        """Says that this node is leaving, which is then not repeated for the coordinator."""
        self._own_leave_message = f"{self._node_name} is leaving ({why})"
        self._console.say(self._own_leave_message)

    def say_own_failure(self, failures: tuple[Failure, ...]) -> None:
        """Shows this node's first failure, which with the coordinator away is all there is."""
        if failures:
            self._console.say(_describe(failures[0]))

    def say_about_node(self, predicate: str) -> None:
        """Says a sentence whose subject is this node."""
        self._console.say(f"{self._node_name} {predicate}")

    def write_event(self, kind: str, event_id: str, fields: dict[str, object]) -> None:
        """Writes an event, if there is an `--events` file."""
        if self._events:
            self._events.write(kind, event_id, fields)

    def _announce(self, generation: Generation, record: JobState, *, is_first: bool) -> None:
        spec = self._config.spec
        if is_first and spec.max_nodes == 1:
            return
        line = f"generation {generation.number}: {count(generation.nodes, 'node')}"
        mesh = MeshSpec.parse(generation.mesh).resolve(generation.world_size)
        if mesh:
            line += f", {mesh.describe()}"
        if record.restarts_spent:
            line += f"; {record.restarts_spent} of {count(spec.max_restarts, 'restart')} spent"
        self._console.say(line)

    def _write_error_file(self, cause: str, failure: Failure) -> None:
        """Leaves the cause for a scheduler that wraps the launcher, as torch's `@record` would."""
        path = self._config.environment.get("TORCHELASTIC_ERROR_FILE")
        if not path:
            return
        details = {"py_callstack": failure.traceback, "timestamp": str(int(failure.time))}
        message = {"message": cause, "extraInfo": details, "errorCode": failure.exit_code}
        text = json.dumps({"message": message})
        self._console.submit(lambda: Path(path).write_text(text, encoding="utf-8"))

    def _say_coordinator_problem(self, problem: str, meanwhile: str | None) -> None:
        if problem != self._coordinator_problem:
            self._coordinator_problem = problem
            meanwhile = meanwhile or f"waiting for up to {self._join_timeout()}"
            self._console.say(f"{problem}; {meanwhile}")

    def _say_stop_order(self, record: JobState) -> None:
        self._say_once(f"{record.run}/stop", STOP_ORDER.reason)

    def _say_once(self, key: str, text: str) -> None:
        # A new coordinator may repeat what the last one said.
        if key not in self._said_keys and text != self._own_leave_message:
            self._said_keys.add(key)
            self._console.say(text)

    def _join_timeout(self) -> str:
        return seconds(self._config.flags.rdzv_conf.join_timeout)


def _describe(failure: Failure) -> str:
    head = (
        f"first failure: rank {failure.rank} (local rank {failure.local_rank}, pid {failure.pid}) "
        f"on {failure.node} {describe_exit(failure)}"
    )
    lines = [head, *(f"  {line}" for line in failure.traceback.splitlines())]
    if failure.secondary:
        lines.append(
            "this reads like a lost peer, so the cause may be on another rank: one that exited "
            "early, or was still cleaning up after an error of its own"
        )
    return "\n".join(lines)
