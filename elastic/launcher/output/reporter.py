"""What a launcher tells its user about the job. It is quiet until something happens."""

import json
from pathlib import Path

from elastic.formatting import count, seconds
from elastic.launcher.config.node import LaunchConfig
from elastic.launcher.output.console import Console
from elastic.launcher.output.events import EventLog, ProgressEvents
from elastic.mesh import MeshSpec
from elastic.net.address import NetworkEndpoint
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
    def __init__(self, config: LaunchConfig, node_name: str, console: Console) -> None:
        self._config = config
        self._node_name = node_name
        self._console = console
        self._events = (
            EventLog(config.flags.events, config.rendezvous.job, console)
            if config.flags.events
            else None
        )
        self._progress: ProgressEvents | None = None
        self._last = Directive(JobState(run=""))
        self._trouble: str | None = None
        self._failure: Failure | None = None
        self._heard: set[str] = set()
        self._own_leave = ""

    def directive(self, directive: Directive) -> None:
        last = self._last
        self._last = directive
        record = directive.record
        generation = directive.record.generation
        if self._trouble is not None and last.record.run:
            self._console.say("the coordinator is back")
        self._trouble = None

        is_new = generation != last.record.generation
        if generation and is_new and not (record.halt or record.settled):
            self._announce(generation, first=last.record.generation is None)
        if generation and record.halt and not record.settled:
            key = f"{generation.ticket}/{record.halt.reason}"
            self._say_once(
                f"{record.run}/stop" if record.halt == STOP_ORDER else key, record.halt.reason
            )
        if directive.wait and directive.wait != last.wait:
            reason = directive.wait.reason
            if directive.wait.short_of_nodes:
                limit = seconds(self._config.flags.rdzv_conf.join_timeout)
                self._console.say(
                    f"{reason} (job {self._config.rendezvous.job}, for up to {limit})"
                )
            elif directive.assignment is None:
                self.of_self(f"is {reason}")
        if record.outcome and self._events:
            outcome = record.outcome.name.lower()
            self._events.write("end", f"{record.run}/end", outcome=outcome)

    def notice(self, notice: JobEvent) -> None:
        if self._events:
            self._events.notice(notice)
        if notice.failure:
            self._failure = notice.failure
            lines = [_describe(notice.failure)]
            if notice.followers:
                lines.append(f"{notice.followers} failed after it")
            if not notice.failure.lasting:
                self._say_once(notice.id, "\n".join(lines))
        elif notice.loud:
            self._say_once(notice.id, notice.reason)

    def workers_start(self, generation: Generation, page: str) -> None:
        """`page` is the first worker's, as its variable names it."""
        if self._events:
            self._progress = ProgressEvents(self._events, generation, page)

    def workers_ended(self) -> None:
        if self._progress:
            self._progress.close()
            self._progress = None

    def trouble(self, why: str, workers_run_on: bool) -> None:
        then = f"the workers run on for up to {seconds(self._config.spec.unattended_limit)}"
        why = f"cannot reach the coordinator at {self._config.rendezvous.endpoint}: {why}"
        self._say_trouble(why, then if workers_run_on else None)

    def stall(self, why: str, workers_run_on: bool) -> None:
        self._say_trouble(why, "the workers run on" if workers_run_on else None)

    def overdue(self, ticket: str) -> None:
        text = "this launcher was frozen past the grace period, so its workers were killed"
        self._say_once(f"{ticket}/overdue", text)

    def say(self, text: str) -> None:
        self._console.say(text)

    def event(self, kind: str, event_id: str, fields: dict[str, object]) -> None:
        if self._events:
            self._events.write(kind, event_id, **fields)

    def of_self(self, predicate: str) -> None:
        self._console.say(f"{self._node_name} {predicate}")

    def leaving(self, why: str) -> None:
        self._own_leave = f"{self._node_name} is leaving ({why})"
        self._console.say(self._own_leave)

    def unreported(self, failures: tuple[Failure, ...]) -> None:
        """With the coordinator away, this node's own failures are all there is to tell."""
        if failures:
            self._console.say(_describe(failures[0]))

    def end(self, record: JobState) -> None:
        if record.outcome is Outcome.STOPPED:
            self._say_once(f"{record.run}/stop", STOP_ORDER.reason)
        if record.outcome is not Outcome.FAILED:
            return
        limit = self._config.spec.max_restarts
        cause = record.halt.reason if record.halt else "a worker failed"
        spent = f"--max-restarts {limit} is spent" if limit else "--max-restarts is 0"
        why = f"{cause}, and {spent}."
        if self._failure and self._failure.lasting:
            why = self._failure.traceback
        self._console.say(f"the job failed: {why}", prefix="elastic-run: ")
        path = self._config.environment.get("TORCHELASTIC_ERROR_FILE")
        if path and self._failure:
            # For a scheduler that wraps the launcher, in the format of torch's `@record`.
            details = {
                "py_callstack": self._failure.traceback,
                "timestamp": str(int(self._failure.time)),
            }
            message = {"message": cause, "extraInfo": details, "errorCode": self._failure.exit_code}
            text = json.dumps({"message": message})
            self._console.submit(lambda: Path(path).write_text(text, encoding="utf-8"))

    def _announce(self, generation: Generation, first: bool) -> None:
        config = self._config
        if first and config.spec.max_nodes == 1:
            return
        mesh = MeshSpec.parse(generation.mesh).resolve(generation.world_size)
        line = f"generation {generation.number}: {count(generation.nodes, 'node')}"
        line += f", {mesh.describe()}" if mesh else ""
        if spent := self._last.record.restarts_spent:
            line += f"; {spent} of {count(config.spec.max_restarts, 'restart')} spent"
        self._console.say(line)
        endpoint = config.rendezvous.endpoint
        embedded = bool(self._last.record.host_id)
        if first and embedded and isinstance(endpoint, NetworkEndpoint) and not endpoint.private:
            self._console.say(
                f"the coordinator is at {endpoint}; if that machine is lost, the job waits for it "
                "to come back. With etcd or elastic-rendezvous, any node may be lost"
            )

    def _say_trouble(self, why: str, then: str | None) -> None:
        if why != self._trouble:
            self._trouble = why
            then = then or f"waiting for up to {seconds(self._config.flags.rdzv_conf.join_timeout)}"
            self._console.say(f"{why}; {then}")

    def _say_once(self, key: str, text: str) -> None:
        """A new coordinator may repeat what the last one said."""
        if key not in self._heard and text != self._own_leave:
            self._heard.add(key)
            self._console.say(text)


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
