"""`elastic.ShardedOptimizer`, for Paddle."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import paddle
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.parts import MASTER_WEIGHT
from elastic.frameworks import by_model
from elastic.frameworks.paddle import _compat, accumulators, arrays, devices, layers, schedulers
from elastic.frameworks.paddle.optimizers import HAS_ONLY_SHARES, Described, Member
from elastic.frameworks.paddle.training import clipping, gradients, views
from elastic.frameworks.paddle.training.adoption import on_mesh_of
from elastic.frameworks.paddle.training.on_mesh import OnMesh
from elastic.frameworks.paddle.training.pieces import GatheredPiece, Piece
from elastic.runtime.buckets import Bucket
from elastic.runtime.errors import TrainingError
from elastic.runtime.job import init
from elastic.runtime.sharded_step import check_settings, unknown_scaler

# By name, since this module must import on a Paddle that is too old to have them all.
_ELEMENTWISE = (
    *("SGD", "Momentum", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("Adagrad", "Adadelta", "RMSProp", "Rprop"),
)


class ShardedOptimizer(by_model.ShardedOptimizer, _compat.LikeAnOptimizer):
    framework = "paddle"

    def __init__(
        self,
        model: nn.Layer,
        optimizers: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        stage: int = 2,
        max_grad_norm: float | None = None,
        elementwise: bool | None = None,
    ) -> None:
        if problem := _compat.problem("ShardedOptimizer"):
            raise TrainingError(problem)
        self.optimizers = _listed(optimizers)
        check_settings(stage, max_grad_norm, "there is no stage 3 for Paddle")
        found = OnMesh.find(model)
        on_mesh = on_mesh_of(model, found.mesh if found else init(framework="paddle").mesh)
        groups = [(it, group) for it in self.optimizers for group in _compat.groups_of(it)]
        clips = [group.get("grad_clip", _compat.default_clip(it)) for it, group in groups]
        # Those that a share is not enough for, by group.
        self._clips = [clip if clipping.needs_whole_mesh(clip) else None for clip in clips]
        given = [(group["params"], _needs_whole(it, elementwise)) for it, group in groups]
        # Where each parameter lies in its bucket's buffer.
        self._homes: dict[Tensor, Tensor] = {}
        self._share_out(on_mesh, layers.named_parameters(model), given, stage, max_grad_norm)
        self.pieces: dict[Tensor, Piece] = {}
        for index, (parameter, member) in enumerate(self._members.items()):
            kind = GatheredPiece if member.is_whole and member.spread.is_cut else Piece
            bucket = self._gradients.reducer.bucket_of[index]
            self.pieces[parameter] = kind(parameter, member.spread, bucket, index, on_mesh.mesh)
        for optimizer in self.optimizers:
            self._hand_over(optimizer)

    def step(self) -> None:
        """Every rank calls it. It uses the gradients up, and skips if any of them is not finite."""
        self._check_unchanged()
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            self._step()

    def minimize(self, loss: Tensor) -> tuple[list[Any], list[Any]]:
        """As in dygraph, it follows `backward`. There are no operators or gradients to return."""
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """They are let go of either way."""
        for parameter in self.pieces:
            gradients.hide(parameter)
            gradients.pop(parameter)
        self._gradients.collect()

    clear_gradients = clear_grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.clear_grad()

    def get_lr(self) -> float:
        """That of the first optimizer."""
        return float(self.optimizers[0].get_lr())

    def set_lr(self, value: float) -> None:
        for optimizer in self.optimizers:
            optimizer.set_lr(value)

    def set_lr_scheduler(self, scheduler: optim.lr.LRScheduler) -> None:
        for optimizer in self.optimizers:
            optimizer.set_lr_scheduler(scheduler)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of the same mesh can load."""
        state = {
            self.names[piece.parameter][0]: held
            for optimizer, piece in self._owned()
            if (held := accumulators.state_of(optimizer, piece.holder) | piece.kept_apart(False))
        }
        rates = [schedulers.rate_of(optimizer) for optimizer in self.optimizers]
        return {"place": self._place, "state": state, "rates": rates}

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_place(state_dict)
        saved = {
            piece: state_dict["state"].get(self.names[piece.parameter][0], {})
            for _, piece in self._owned()
        }
        for optimizer, rate in zip(self.optimizers, state_dict["rates"], strict=True):
            accumulators.create(optimizer, (piece.holder for piece in saved if saved[piece]))
            schedulers.set_rate(optimizer, rate)
        for optimizer, piece in self._owned():
            if not (state := saved[piece]):
                _compat.forget_parameter(optimizer, piece.holder)
            held = accumulators.state_of(optimizer, piece.holder) | piece.kept_apart(True)
            for key in held.keys() & state.keys():
                if held[key].size:
                    held[key].set_value(state[key])
            piece.loaded(MASTER_WEIGHT in state)

    load_state_dict = set_state_dict

    def _owned(self) -> list[tuple[Any, Piece]]:
        pieces = {piece.holder: piece for piece in self.pieces.values()}
        return [
            (optimizer, pieces[holder])
            for optimizer in self.optimizers
            for group in _compat.groups_of(optimizer)
            for holder in group["params"]
        ]

    def _described_for_checkpoint(self) -> list[Described]:
        def member(parameter: Tensor) -> Member:
            piece = self.pieces.get(parameter)
            seat = piece if piece and piece.is_owned else None
            return Member(self.names[parameter], seat, is_frozen=piece is None)

        groups = ([member(parameter) for parameter in given] for given in self.given)
        return [
            Described(it, [next(groups) for _ in _compat.groups_of(it)]) for it in self.optimizers
        ]

    def _clip(self, norm: float, used: set[int]) -> None:
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            self._gradients.scale_all(self.max_grad_norm / norm)
        if any(self._clips):
            pieces = {it: piece for i, (it, piece) in enumerate(self.pieces.items()) if i in used}
            groups = [[pieces[it] for it in given if it in pieces] for given in self.given]
            clipping.clip(self._on_mesh, list(zip(self._clips, groups, strict=True)))

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            if _compat.can_step(optimizer):
                optimizer.step()

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
        dtype: Any = bucket.kind.dtype
        buffer = paddle.zeros([bucket.plan.bounds[-1]], dtype)
        for index, start in bucket.plan.starts.items():
            if size := (parameter := self._gradients.parameters[index]).size:
                home = views.shaped(views.part(buffer, start, start + size), parameter.shape)
                self._homes[parameter] = home
                _move(parameter, home)
        return bucket.parts(buffer)

    def _hand_over(self, optimizer: Any) -> None:
        """Its groups get the holders. Of any state that it has, each rank keeps its share."""
        accumulators.settle(optimizer)
        earlier, groups = {}, _compat.groups_of(optimizer)
        for group in groups:
            pieces = [self.pieces[it] for it in group["params"] if it in self.pieces]
            for piece in pieces:
                if state := accumulators.state_of(optimizer, piece.parameter):
                    earlier[piece] = state
            for parameter in group["params"]:
                _compat.forget_parameter(optimizer, parameter)
            group["params"] = [piece.holder for piece in pieces if piece.is_owned]
            if clipping.needs_whole_mesh(group.get("grad_clip")):
                group["grad_clip"] = None
        if clipping.needs_whole_mesh(_compat.default_clip(optimizer)):
            _compat.drop_default_clip(optimizer)
        _compat.set_groups(optimizer, groups)
        accumulators.create(optimizer, (piece.holder for piece in earlier if piece.is_owned))
        for piece, state in earlier.items():
            piece.take_state(state, accumulators.state_of(optimizer, piece.holder))
        # A rule may go by a parameter's shape or identity, which its holder lacks.
        parameter_of = {piece.holder: parameter for parameter, piece in self.pieces.items()}
        _compat.redirect_rules(optimizer, parameter_of)
        for name in ("step", "minimize"):
            setattr(optimizer, name, partial(self._guarded, optimizer, getattr(optimizer, name)))
        setattr(optimizer, HAS_ONLY_SHARES, True)

    def _guarded(self, optimizer: Any, call: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._check_is_stepping(optimizer)
        return call(*given, **named)

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        for parameter, member in self._members.items():
            if parameter.dtype != member.dtype:
                raise self._has_moved(parameter)
            views.pack(parameter)
        for parameter, home in self._homes.items():
            # Some of Paddle's ways to set a value give the parameter other memory.
            if parameter.data_ptr() != home.data_ptr():
                is_elsewhere = devices.device_of(parameter) != devices.device_of(home)
                if parameter.shape != home.shape or is_elsewhere:
                    raise self._has_moved(parameter)
                _move(parameter, home)

    def _refuse_scaler(self) -> NoReturn:
        raise unknown_scaler()


def _move(parameter: Tensor, home: Tensor) -> None:
    views.pack(parameter)
    arrays.assign(home, parameter)
    _compat.use_memory(parameter, of=home)


def _listed(given: Any) -> list[Any]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in optimizers:
        if accumulators.innermost(optimizer) not in (None, optimizer):
            raise TrainingError(
                f"ShardedOptimizer does the work of {type(optimizer).__name__}. Give it the plain "
                "optimizer."
            )
        if isinstance(optimizer, optim.LBFGS):
            raise TrainingError("LBFGS cannot work on shares. Use another optimizer.")
    if not optimizers or not all(isinstance(it, optim.Optimizer) for it in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "paddle.optimizer.AdamW(parameters=model.parameters())."
        )
    return optimizers


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    if elementwise is not None:
        return not elementwise
    # Not a subclass, which may look at a whole tensor.
    return not any(type(optimizer) is getattr(optim, name, None) for name in _ELEMENTWISE)
