"""The sharded model's own forward pass, which ends early on a pipeline stage."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from elastic.frameworks.torch.parallel.context import ParallelContext
from elastic.runtime.parallel.stages import StageEnded
from elastic.runtime.parallel.validate import check_has_no_cache


@dataclass(eq=False)
class RootForward:
    """In place of `forward` and not around the model, so that FSDP2's hooks see it end."""

    # Under this name, `inspect.signature` finds it.
    __wrapped__: Callable[..., Any]
    context: ParallelContext
    device: torch.device
    is_pretrained: bool

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        routers = self.context.routers
        pipeline = self.context.pipeline
        if self.is_pretrained and (pipeline or self.context.sp):
            check_has_no_cache(keywords)
        if pipeline and not pipeline.stage.is_running:
            # The output would bring every stage the last one's cache.
            keywords |= {"use_cache": False} if self.is_pretrained else {}
            return pipeline.call(partial(self, *arguments, **keywords))
        sums = pipeline.router_sums if pipeline else None
        try:
            output = self.__wrapped__(
                *arguments, **routers.begin(arguments, keywords) if routers else keywords
            )
        except StageEnded:
            assert pipeline is not None
            result = pipeline.stage.result()
            sums = routers.end(sums, self.device) if routers else None
            return [result] if sums is None else [result, sums]
        if routers and routers.is_recording and self.context.gathers_outputs:
            output["router_logits"] = routers.logits(len(output["logits"]))
        if routers and (sums := routers.end(sums, self.device)) is not None:
            output["aux_loss"] = routers.loss(sums)
            if output.get("loss") is not None:
                output["loss"] = output.loss + routers.coefficient * output.aux_loss
        return output
