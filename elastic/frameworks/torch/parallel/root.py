"""The cut model's own forward pass, which ends early on a pipeline stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from elastic.frameworks.torch.parallel import layers
from elastic.frameworks.torch.parallel.cuts import Cuts
from elastic.frameworks.torch.parallel.stages import StageEnded
from elastic.runtime.errors import TrainingError


@dataclass(eq=False)
class Root:
    """In place of `forward` and not around the model, so that FSDP2's hooks see it end."""

    # Under this name, `inspect.signature` finds it.
    __wrapped__: Callable[..., Any]
    cuts: Cuts
    device: torch.device

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        routers, pipeline = self.cuts.routers, self.cuts.pipeline
        if pipeline:
            pipeline.stage.check_is_running()
        sums = pipeline.router_sums if pipeline else None
        try:
            output = self.__wrapped__(
                *arguments, **routers.begin(keywords) if routers else keywords
            )
        except StageEnded:
            assert pipeline is not None
            if pipeline.stage.result is None:
                raise TrainingError(
                    f"the model reached a later stage before {pipeline.stage.last_layer}. For pp, "
                    "layers must run in the order of their definition, and before the last modules."
                ) from None
            result = layers.checked(pipeline.stage.result, pipeline.stage.last_layer)
            return result, routers and routers.end(sums, self.device)
        if routers and (sums := routers.end(sums, self.device)) is not None:
            output["aux_loss"] = routers.loss(sums)
            if output.get("loss") is not None:
                output["loss"] = output.loss + routers.coefficient * output.aux_loss
        return output
