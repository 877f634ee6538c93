"""Probing what a model supports, once for all ranks."""

from typing import Any

from rollwise.device.accelerator import Accelerator
from rollwise.errors import RollwiseError
from rollwise.learner.mesh import Mesh
from rollwise.model.layers import in_float32, with_borrowed_weights
from rollwise.model.routing import check_replay
from rollwise.model.support import ModelSupport, probe_support


def probe_together(
    model: Any, mesh: Mesh, accelerator: Accelerator, fast_path: bool, replays_routes: bool = False
) -> ModelSupport:
    """Have the first rank probe the model, and return the result, or raise its error, on all.

    With several ranks, the model is still on the host and is not sharded yet.
    """
    found: ModelSupport | RollwiseError | None = None
    if mesh.rank == 0:
        device = accelerator.device
        try:
            with with_borrowed_weights(model, device) if mesh.device_mesh else in_float32(model):
                found = probe_support(model, fast_path)
                if replays_routes:
                    check_replay(model)
        except RollwiseError as error:
            found = error
    found = mesh.gather(found)[0]
    if isinstance(found, RollwiseError):
        raise found
    assert found
    return found
