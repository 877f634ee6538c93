"""Checks of the groups that a user's loop passes to a session, and may have made or edited."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from rollwise.errors import RollwiseError
from rollwise.records import Group, Sample
from rollwise.utils.token_tree import fault_of_forks


def listed(groups: Any) -> list[Group]:
    """Return `groups` as a list, or raise if they are anything other than groups of samples."""
    if isinstance(groups, Group):
        raise RollwiseError("expected a list of groups, and got one group; pass [group]")
    found = list(groups) if isinstance(groups, Iterable) else [groups]
    for index, group in enumerate(found):
        if not isinstance(group, Group):
            raise RollwiseError(
                f"expected a list of groups, as sample returns; got a {type(group).__name__}"
            )
        if not all(isinstance(sample, Sample) for sample in group.samples):
            raise RollwiseError(f"groups[{index}].samples must hold only rollwise.Sample objects")
    return found


def check_tokens(groups: Sequence[Group], vocabulary: int, context: int | None) -> None:
    """Raise unless the model can read every sample, and each has one entry for each token."""
    for index, group in enumerate(groups):
        if not len(group.prompt.token_ids):
            raise RollwiseError(f"groups[{index}].prompt has no tokens")
        _check_ids(group.prompt.token_ids, vocabulary, f"groups[{index}].prompt")

    for where, group, sample in _each_sample(groups):
        length = len(sample.token_ids)
        for name in ("logprobs", "loss_mask", "versions"):
            if (entries := len(getattr(sample, name))) != length:
                raise RollwiseError(
                    f"{where} has {length} token_ids and {entries} entries in {name}; "
                    "token_ids, logprobs, loss_mask and versions need one for each token"
                )
        if not length:
            continue
        _check_ids(sample.token_ids, vocabulary, where)
        if np.asarray(sample.loss_mask).dtype != bool:
            raise RollwiseError(f"{where}.loss_mask must hold only True and False")
        if fault := fault_of_forks(sample.forks, len(group.prompt.token_ids), sample.loss_mask):
            raise RollwiseError(f"{where}.forks {fault}")
        if context and sample.tree(group.prompt.token_ids).longest() > context:
            raise RollwiseError(
                f"{where} and its prompt are longer than the model's context of {context:,} tokens"
            )


def settle_rewards(groups: Sequence[Group]) -> None:
    """Turn rewards such as NumPy's numbers into floats. Raise if one is not a finite number."""
    for where, _, sample in _each_sample(groups):
        if sample.reward is None:
            continue
        try:
            is_finite = math.isfinite(sample.reward)
        except (TypeError, ValueError):
            is_finite = False
        if not is_finite:
            raise RollwiseError(
                f"{where}.reward must be a finite number or None, and is {sample.reward!r:.100}"
            )
        sample.reward = float(sample.reward)


def lack_advantages(groups: Sequence[Group]) -> bool:
    """Return whether there are samples to train on, with no teacher and no advantage ever set."""
    samples = [sample for group in groups for sample in group.samples if not sample.ignored]
    if any(group.teachers for group in groups):
        return False
    return bool(samples) and not any(sample.has_advantage for sample in samples)


def _each_sample(groups: Sequence[Group]) -> Iterator[tuple[str, Group, Sample]]:
    for index, group in enumerate(groups):
        for place, sample in enumerate(group.samples):
            yield f"groups[{index}].samples[{place}]", group, sample


def _check_ids(token_ids: Sequence[int], vocabulary: int, where: str) -> None:
    ids = np.asarray(token_ids)
    if ids.dtype.kind not in "iu" or ids.ndim != 1 or ids.min() < 0 or ids.max() >= vocabulary:
        raise RollwiseError(
            f"{where}.token_ids must be in the model's vocabulary: "
            f"whole numbers from 0 to {vocabulary - 1:,}"
        )
