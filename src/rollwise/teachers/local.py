"""Loading the teachers that run beside the learner, which calls them a micro-batch at a time."""

from collections.abc import Mapping

import torch

from rollwise.config import Config
from rollwise.device.accelerator import Accelerator
from rollwise.learner.budget import has_own_weights
from rollwise.learner.distillation import Teacher
from rollwise.learner.mesh import Mesh
from rollwise.learner.probing import probe_together
from rollwise.learner.sharding import shard_frozen
from rollwise.model.loading import ModelFiles
from rollwise.model.lora import Adapters
from rollwise.model.policy import Policy
from rollwise.model.precision import load_rounded
from rollwise.utils.log import log


def load_teachers(
    config: Config,
    student: ModelFiles,
    files: Mapping[str, ModelFiles],
    policy: Policy,
    adapters: Adapters | None,
    device: Accelerator,
    mesh: Mesh,
) -> dict[str, Teacher]:
    """Return all teachers and the reference model by name. `files` has those of the local ones.

    The student's own `policy` serves as the current student, and under LoRA as the initial one.
    Other local teachers are sharded like the student, so all ranks must call this together.
    """
    teachers = {}
    for name, teacher in config.active_teachers().items():
        if has_own_weights(config, name):
            frozen = _load_frozen(name, files[name], config, policy, device, mesh)
            teachers[name] = Teacher(name, teacher, student.known_ids, frozen)
        elif not teacher.is_local:
            teachers[name] = Teacher(name, teacher, student.known_ids, None)
        elif adapters and teacher.student != "current":
            teachers[name] = Teacher(name, teacher, student.known_ids, policy, adapters.initial)
        else:
            teachers[name] = Teacher(name, teacher, student.known_ids, policy)
    return teachers


def _load_frozen(
    name: str, files: ModelFiles, config: Config, student: Policy, device: Accelerator, mesh: Mesh
) -> Policy:
    if mesh.device_mesh:
        model = load_rounded(files, torch.device("cpu"), device.dtype, mesh.own_rows)
    else:
        model = load_rounded(files, device.device, device.dtype)
    support = probe_together(model, mesh, device, config.trainer.fast_path)
    if not support.fast:
        log.info(f"{name} takes the plain, slower path: {support.reason}.")
    if not mesh.device_mesh:
        return Policy(model, support, device)
    # All ranks must gather equally often, so a micro-batch has to fit in a single pass.
    if support.fast or (support.padding.training and not student.support.fast):
        policy = Policy(model, support, device)
        shard_frozen(policy, mesh, device)
        return policy
    log.info(f"{name} cannot be sharded on that path, so every rank holds all of it.")
    return Policy(load_rounded(files, device.device, device.dtype), support, device)
