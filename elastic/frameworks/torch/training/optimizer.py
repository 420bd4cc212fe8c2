"""`elastic.ShardedOptimizer`."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from elastic.frameworks.torch import modules
from elastic.frameworks.torch.tensors import local_of
from elastic.frameworks.torch.training.adoption import on_mesh_of
from elastic.frameworks.torch.training.gradients import Gradients, member_of
from elastic.frameworks.torch.training.on_mesh import OnMesh
from elastic.frameworks.torch.training.pieces import GatheredPiece, Piece
from elastic.runtime.buckets import Bucket
from elastic.runtime.errors import TrainingError
from elastic.runtime.job import init

log = logging.getLogger("elastic")

_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


class ShardedOptimizer(optim.Optimizer):
    """Runs the user's optimizers on this rank's share of the parameters.

    It changes them: their groups, which are also its own, hold the shares from then on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        stage: int = 2,
        max_grad_norm: float | None = None,
        elementwise: bool | None = None,
    ) -> None:
        self.optimizers = _listed(optimizers)
        _check_settings(stage, max_grad_norm)
        self.max_grad_norm = max_grad_norm
        # Of the last step, over the whole mesh and before clipping.
        self.grad_norm: float | None = None
        found = OnMesh.find(model) if isinstance(model, nn.Module) else None
        self._on_mesh = on_mesh = on_mesh_of(model, found.mesh if found else init().mesh)
        self.names: dict[Tensor, list[str]] = defaultdict(list)
        for name, parameter in modules.named_parameters(model):
            self.names[parameter].append(name)

        groups = [group for it in self.optimizers for group in it.param_groups]
        # Each group's parameters, as the user gave them.
        self.given = [list(group["params"]) for group in groups]
        self._check_parameters()
        members = {
            parameter: member_of(
                parameter, on_mesh.spreads[parameter], _needs_whole(it, elementwise)
            )
            for it in self.optimizers
            for group in it.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        }
        self._frozen = [it for given in self.given for it in given if it not in members]
        self._gradients = on_mesh.claim(
            lambda name: Gradients(list(members), list(members.values()), on_mesh.mesh, name, stage)
        )
        reducer = self._gradients.reducer
        self._buffers = {it: self._flatten(it) for it in reducer.buckets if it.sharers}
        self._addresses = [local_of(parameter).data_ptr() for parameter in members]
        self.pieces: dict[Tensor, Piece] = {}
        for index, (parameter, member) in enumerate(members.items()):
            kind = GatheredPiece if member.is_whole and member.spread.is_cut else Piece
            bucket = reducer.bucket_of[index]
            self.pieces[parameter] = kind(parameter, member.spread, bucket, index, on_mesh.mesh)

        first, *others = (it.defaults for it in self.optimizers)
        shared = {key: value for key, value in first.items() if all(key in it for it in others)}
        self._is_made = False
        super().__init__([{"params": []}], shared)
        self._is_made, self.param_groups = True, groups
        self._hand_over()
        self._is_stepping = False
        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(self._check_is_stepping)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Every rank calls it. It uses the gradients up, and skips if any of them is not finite."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self._check_unchanged()
        with torch.no_grad():
            self._gradients.sweep()
            self.grad_norm, used = self._on_mesh.tally(self._gradients)
            if math.isfinite(self.grad_norm):
                self._update(self.grad_norm, used)
            elif self._on_mesh.mesh.rank == 0:
                log.warning("a step is skipped, since its gradient's norm is %s", self.grad_norm)
        self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients.reducer.forget()
        for parameter in self.pieces:
            parameter.grad = None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_made:
            raise TrainingError("add the group to your optimizer before you wrap it.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of the same mesh can load."""
        return {
            "place": self._place,
            "optimizers": [it.state_dict() for it in self.optimizers],
            "master_weights": [piece.master for piece in self.pieces.values()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict.get("place") != self._place:
            raise TrainingError(
                f"this is {self._place}, and the state is of {state_dict.get('place') or 'no mesh'}"
                ". To go from one mesh to another, give the optimizer itself to elastic.checkpoint."
            )
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = [group for it in self.optimizers for group in it.param_groups]
        for piece, master in zip(self.pieces.values(), state_dict["master_weights"], strict=True):
            piece.take_master(master if master is None else master.to(piece.holder, copy=True))

    @property
    def _place(self) -> str:
        return f"rank {self._on_mesh.mesh.rank} of {self._on_mesh.mesh}"

    def _update(self, norm: float, used: set[int]) -> None:
        if self.max_grad_norm is not None and (factor := self.max_grad_norm / (norm + 1e-6)) < 1:
            for bucket in self._gradients.reducer.buckets:
                if bucket.total is not None:
                    bucket.total.mul_(factor)
        pieces = [piece for index, piece in enumerate(self.pieces.values()) if index in used]
        for piece in pieces:
            piece.prepare()
        self._is_stepping = True
        for optimizer in self.optimizers:
            optimizer.step()
        self._is_stepping = False
        for piece in pieces:
            piece.finish()
        works = [
            bucket.sharers.all_gather(parts, parts[bucket.rank], blocking=False)
            for bucket, parts in self._buffers.items()
            if bucket.sharers and not used.isdisjoint(bucket.plan.starts)
        ]
        for work in works:
            work.result()

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
        """Moves the weights into one buffer, so that an all-gather fills them with no copy."""
        parameters = self._gradients.parameters
        buffer = local_of(parameters[next(iter(bucket.plan.starts))]).new_zeros(
            bucket.plan.bounds[-1]
        )
        for index, start in bucket.plan.starts.items():
            local = local_of(parameters[index])
            local.data = buffer[start : start + local.numel()].view(local.shape).copy_(local.data)
        return bucket.parts(buffer)

    def _hand_over(self) -> None:
        """Some optimizers have state from the start, and each rank keeps its share of that."""
        for optimizer in self.optimizers:
            earlier, optimizer.state = optimizer.state, defaultdict(dict)
            for group in optimizer.param_groups:
                pieces = [self.pieces[it] for it in group["params"] if it in self.pieces]
                pieces = [piece for piece in pieces if piece.is_owned]
                group["params"] = [piece.holder for piece in pieces]
                group.pop("param_names", None)
                for piece in pieces:
                    if state := earlier.get(piece.parameter):
                        optimizer.state[piece.holder] = piece.share_of_state(state)

    def _check_parameters(self) -> None:
        seen: set[Tensor] = set()
        for parameter in (it for given in self.given for it in given):
            if parameter not in self.names:
                raise TrainingError(
                    f"the optimizer has a parameter of shape {list(parameter.shape)} that is not "
                    "the model's. Make the optimizer after elastic.parallelize, from "
                    "model.parameters(), and wrap it once."
                )
            if parameter in seen:
                raise TrainingError(
                    f"{self.names[parameter][0]} is given to an optimizer twice. Keep one."
                )
            seen.add(parameter)

    def _check_is_stepping(self, optimizer: optim.Optimizer, *_: object) -> None:
        if not self._is_stepping:
            raise TrainingError(
                f"{type(optimizer).__name__} has no gradients of its own any more. Call step() of "
                "the ShardedOptimizer around it."
            )

    def _check_unchanged(self) -> None:
        if self._gradients.is_closed:
            raise TrainingError("a later ShardedOptimizer has taken over these parameters.")
        if thawed := [parameter for parameter in self._frozen if parameter.requires_grad]:
            raise TrainingError(
                f"{self.names[thawed[0]][0]} was frozen when the ShardedOptimizer was made. Make "
                "it while all that will ever train requires gradients, and freeze afterwards."
            )
        for index, parameter in enumerate(self.pieces):
            is_flat = self._gradients.reducer.bucket_of[index] in self._buffers
            if is_flat and local_of(parameter).data_ptr() != self._addresses[index]:
                raise TrainingError(
                    f"{self.names[parameter][0]} has moved to other memory since the "
                    "ShardedOptimizer was made. Cast or move the model before that."
                )


def _listed(given: Any) -> list[optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(it, optim.Optimizer) for it in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "torch.optim.AdamW(model.parameters())."
        )
    for optimizer in optimizers:
        if isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
            kind = type(optimizer).__name__
            raise TrainingError(f"{kind} cannot work on shares. Use another optimizer.")
    return optimizers


def _check_settings(stage: int, max_grad_norm: float | None) -> None:
    if stage not in (1, 2):
        raise TrainingError(
            f"stage cannot be {stage!r}. Use 1 or 2; for 3, give elastic.parallelize "
            "shard_parameters=True."
        )
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise TrainingError(f"max_grad_norm cannot be {max_grad_norm!r}. Use above 0, or None.")


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    # Not a subclass, which may look at a whole tensor.
    return not (type(optimizer) in _ELEMENTWISE if elementwise is None else elementwise)
