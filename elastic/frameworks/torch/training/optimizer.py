"""`elastic.ShardedOptimizer`, for torch."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim

from elastic.frameworks import by_model
from elastic.frameworks.torch import _compat, modules
from elastic.frameworks.torch.tensors import local_of
from elastic.frameworks.torch.training.adoption import on_mesh_of
from elastic.frameworks.torch.training.on_mesh import OnMesh
from elastic.frameworks.torch.training.pieces import GatheredPiece, Piece
from elastic.runtime.buckets import Bucket
from elastic.runtime.errors import TrainingError
from elastic.runtime.job import init
from elastic.runtime.sharded_step import check_settings, unknown_scaler

_THIRD_STAGE = "for 3, give elastic.parallelize shard_parameters=True"
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


class ShardedOptimizer(by_model.ShardedOptimizer, _compat.SkipsOwnSteps, optim.Optimizer):
    """The optimizers' groups are also its own."""

    framework = "torch"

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
        check_settings(stage, max_grad_norm, _THIRD_STAGE)
        found = OnMesh.find(model) if isinstance(model, nn.Module) else None
        on_mesh = on_mesh_of(model, found.mesh if found else init().mesh)
        groups = [group for it in self.optimizers for group in it.param_groups]
        given = [
            (group["params"], _needs_whole(it, elementwise))
            for it in self.optimizers
            for group in it.param_groups
        ]
        self._share_out(on_mesh, modules.named_parameters(model), given, stage, max_grad_norm)
        members, reducer = self._members, self._gradients.reducer
        self._addresses = [local_of(parameter).data_ptr() for parameter in members]
        self.pieces: dict[Tensor, Piece] = {}
        for index, (parameter, member) in enumerate(members.items()):
            kind = GatheredPiece if member.is_whole and member.spread.is_cut else Piece
            bucket = reducer.bucket_of[index]
            self.pieces[parameter] = kind(parameter, member.spread, bucket, index, on_mesh.mesh)

        first, *others = (it.defaults for it in self.optimizers)
        shared = {key: value for key, value in first.items() if all(key in it for it in others)}
        self._is_made = False
        optim.Optimizer.__init__(self, [{"params": []}], shared)
        self._is_made, self.param_groups = True, groups
        self._hand_over()
        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(self._check_is_stepping)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Every rank calls it. It uses the gradients up, and skips if any of them is not finite."""
        # A scaler that has checked no gradient leaves an empty sum here.
        if isinstance(vars(self).get("found_inf"), int):
            del self.found_inf, self.grad_scale
            raise unknown_scaler()
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self._check_unchanged()
        with torch.no_grad():
            self._step()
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
        self._check_place(state_dict)
        for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        self.param_groups = [group for it in self.optimizers for group in it.param_groups]
        for piece, master in zip(self.pieces.values(), state_dict["master_weights"], strict=True):
            piece.take_master(master if master is None else master.to(piece.holder, copy=True))

    def _clip(self, norm: float, used: set[int]) -> None:
        if self.max_grad_norm is not None and (factor := self.max_grad_norm / (norm + 1e-6)) < 1:
            self._multiply_gradients(factor)

    def _multiply_gradients(self, factor: float) -> None:
        for bucket in self._gradients.reducer.buckets:
            if bucket.total is not None:
                bucket.total.mul_(factor)

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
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

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        for index, parameter in enumerate(self.pieces):
            is_flat = self._gradients.reducer.bucket_of[index] in self._buffers
            if is_flat and local_of(parameter).data_ptr() != self._addresses[index]:
                raise self._has_moved(parameter)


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


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    # Not a subclass, which may look at a whole tensor.
    return not (type(optimizer) in _ELEMENTWISE if elementwise is None else elementwise)
