"""Running a stage on torch's 1F1B schedule, with micro-batches of any shapes."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from elastic.collectives.group import Work
from elastic.frameworks.torch.training import nested, seeds
from elastic.frameworks.torch.training.passes import Passes
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.order import derived
from elastic.runtime.parallel.stages import ONLY_A_STAGE, Stage

_HEADER_BYTES = 256
# Each stage hands on its last layer's result, and the routers' sums so far.
_HANDED_ON = 2


class Pipeline:
    def __init__(self, stage: Stage, mesh: JobMesh) -> None:
        self.stage, self.mesh = stage, mesh
        self.router_sums: Tensor | None = None
        self.passes: Passes
        self.announcements: list[Any] = []
        # By micro-batch, until its backward pass.
        self.received: dict[int, Tensor | None] = {}
        self._group = mesh.process_group("pp")
        self._schedules: dict[int, Any] = {}
        self._is_checked = False

    def run(self, passes: Passes) -> None:
        self.passes, rounds = passes, len(passes.loaded)
        if rounds not in self._schedules:
            # With fewer micro-batches than stages, 1F1B would not be past its warm-up either.
            kind = Schedule1F1B if rounds >= self.mesh.pp else ScheduleGPipe
            stage = _Scheduled(self, self._group)
            self._schedules[rounds] = kind(stage, rounds, lambda loss, _: loss, scale_grads=False)
        numbers = torch.arange(rounds, device="cpu")
        try:
            self._schedules[rounds].step(number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:
            # torch wraps what the model raises in a list of the arguments that we gave it.
            raise error.__cause__ or error from None
        finally:
            del self.passes
        while self.announcements:
            self.announcements.pop().result()

    def forward(self, number: int, received: tuple[Tensor, ...]) -> Any:
        result, sums = received or (None, None)
        self.received[number] = result
        return self._run_stage(lambda: self.passes.forward(number, self._finish), result, sums)

    def call(self, model: Callable[[], Any]) -> Any:
        """For evaluation: one stage after another, and each gets the last one's output."""
        if torch.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("torch"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed, own = int(torch.randint(2**62, (), device="cpu")), self.mesh.coordinates["pp"]
        output: Any = None, None
        for stage in range(self.mesh.pp):
            if stage == own:
                with seeds.seeded(derived(seed, stage), self.mesh.trainer.device):
                    output = self._run_stage(model, *output)
            output = self._shared(output, stage)
        return output

    def pass_on(self, model: Callable[[], Any], counts: bool) -> Any:
        """Forward only, while the other stages work on other micro-batches."""
        group, at = self.mesh.group("pp"), self.mesh.coordinates["pp"]
        received = self.announced() if at else []
        for tensor in received:
            group.receive(tensor, at - 1)

        def checked() -> Any:
            output = model()
            if counts:
                self.stage.check_first_needs_no_more(nested.tensors_in(output))
            return output

        output = self._run_stage(checked, *received or (None, None))
        if self.mesh.next_stage is not None:
            self.announce(handed_on := _handed_on(output)).result()
            for tensor in handed_on:
                group.send(tensor, at + 1)
        return output

    def announce(self, tensors: Sequence[Tensor]) -> Work:
        """Tells the next stage what to make room for."""
        text = json.dumps([(str(it.dtype).removeprefix("torch."), it.shape) for it in tensors])
        header = torch.tensor([*text.ljust(_HEADER_BYTES).encode()], dtype=torch.uint8)
        group = self.mesh.group("pp")
        return group.send(header.to(self.mesh.trainer.device), group.rank + 1, blocking=False)

    def announced(self) -> list[Tensor]:
        """Room for what the previous stage sends next."""
        group, device = self.mesh.group("pp"), self.mesh.trainer.device
        header = torch.empty(_HEADER_BYTES, dtype=torch.uint8, device=device)
        group.receive(header, group.rank - 1)
        return [
            torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for dtype, shape in json.loads(bytes(header.tolist()))
        ]

    def _run_stage(self, model: Callable[[], Any], result: Any, sums: Any) -> Any:
        self.router_sums = sums if sums is not None and len(sums) else None
        try:
            with self.stage.running(result):
                return model()
        finally:
            self.router_sums = None

    def _shared(self, output: Any, stage: int) -> Any:
        """Its form goes first, with tensors that hold nothing."""
        group, device = self.mesh.group("pp"), self.mesh.trainer.device
        forms = [None]
        if is_own := stage == group.rank:
            # Made anew here too, which may put a `transformers` output in another order.
            output = nested.map_tensors(lambda it: it.detach().to(device).contiguous(), output)
            forms = [nested.map_tensors(lambda it: it.to("meta"), output)]
        dist.broadcast_object_list(forms, group=self._group, device=device, group_src=stage)
        if not is_own:
            output = nested.map_tensors(lambda it: it.new_empty(it.shape, device=device), forms[0])
        for tensor in nested.tensors_in(output):
            group.broadcast(tensor, stage)
        return output

    def _finish(self, number: int, output: Any, batch: Any) -> Any:
        if self.mesh.next_stage is None:
            self._check_needs_no_more(number, loss := self.passes.loss(number, output, batch))
            return loss
        self._check_needs_no_more(number, output[0])
        return _handed_on(output)

    def _check_needs_no_more(self, number: int, result: Tensor) -> None:
        if self.passes.shares[number]:
            self.stage.check_needs_no_more(result)


def _handed_on(output: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor]:
    result, sums = output
    return result.contiguous(), result.new_empty(0) if sums is None else sums


class _Module(nn.Module):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self._pipeline = pipeline

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        return self._pipeline.forward(int(number), received)


class _Scheduled(PipelineStage):
    """torch fixes each shape for good, so a header says what to make room for this time."""

    def __init__(self, pipeline: Pipeline, group: Any) -> None:
        self._pipeline, mesh = pipeline, pipeline.mesh
        device = mesh.trainer.device
        # Given these, it makes no trial run of the model.
        any_shape = (torch.empty(0, device=device, requires_grad=True),) * _HANDED_ON
        inputs = any_shape if mesh.previous_stage is not None else ()
        super().__init__(
            _Module(pipeline),
            mesh.coordinates["pp"],
            mesh.pp,
            device,
            inputs,
            any_shape,
            group=group,
        )

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_last:
            work = self._pipeline.announce(self.fwd_cache[fwd_chunk_id][0])
            self._pipeline.announcements.append(work)
        return super().get_fwd_send_ops(fwd_chunk_id)

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> Any:
        if not self.is_first:
            rooms = self._pipeline.announced()
            for info, room in zip(self.args_recv_info[fwd_chunk_id], rooms, strict=True):
                info.buffer = room
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> Any:
        if not self.is_last:
            outputs = self.fwd_cache[bwd_chunk_id][0]
            for info, output in zip(self.grad_recv_info[bwd_chunk_id], outputs, strict=True):
                info.buffer = torch.empty_like(output)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def backward_one_chunk(self, bwd_chunk_id: int, *arguments: Any, **keywords: Any) -> None:
        inputs = () if self.is_first else self.args_recv_info[bwd_chunk_id]
        with (
            self._pipeline.passes.backward(bwd_chunk_id),
            # Activation checkpointing may call the stand-ins again.
            self._pipeline.stage.running(self._pipeline.received.pop(bwd_chunk_id)),
        ):
            super().backward_one_chunk(bwd_chunk_id, *arguments, **keywords)
        if not self.is_first:
            self.bwd_cache[bwd_chunk_id] = tuple(
                torch.zeros_like(info.buffer) if gradient is None else gradient.contiguous()  # type: ignore[arg-type]
                for info, gradient in zip(inputs, self.bwd_cache[bwd_chunk_id], strict=True)
            )
        # Or every micro-batch's activations would stay, which is what 1F1B is there to avoid.
        for info in (*inputs, *self.grad_recv_info[bwd_chunk_id]):
            info.buffer = None
