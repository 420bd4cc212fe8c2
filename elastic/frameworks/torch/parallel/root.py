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
    """Replaces the model's `forward`, to end a stage early and to add the routers' loss.

    It is not a wrapper around the model, so that FSDP2's hooks see the pass end.
    """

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
            if self.is_pretrained:
                # The output would bring every stage the last one's cache.
                keywords["use_cache"] = False
            return pipeline.call(partial(self, *arguments, **keywords))
        earlier_sums = pipeline.router_sums if pipeline else None
        if routers:
            keywords = routers.begin(arguments, keywords)
        try:
            output = self.__wrapped__(*arguments, **keywords)
        except StageEnded:
            assert pipeline is not None
            result = pipeline.stage.result()
            sums = routers.end(earlier_sums, self.device) if routers else None
            return [result] if sums is None else [result, sums]
        if routers is None:
            return output
        if routers.is_recording and self.context.gathers_outputs:
            output["router_logits"] = routers.logits(len(output["logits"]))
        sums = routers.end(earlier_sums, self.device)
        if sums is not None:
            output["aux_loss"] = routers.loss(sums)
            if output.get("loss") is not None:
                output["loss"] = output.loss + routers.coefficient * output.aux_loss
        return output
