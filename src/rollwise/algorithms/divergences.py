"""How far a student's next-token distribution is from a teacher's, at temperature 1."""

import math

import torch
from torch import Tensor

SMALLEST_REST = 1e-6  # below this, one minus a sum of float32 probabilities is rounding
NOTHING = -1e4  # a log-probability that counts for nothing, and unlike -inf subtracts to 0


def divergence(student: Tensor, teacher: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """From log-probabilities, [rows, outcomes]: each row's `kind`, and its detached reverse KL."""
    reverse = _kl(student, teacher)
    if kind == "reverse_kl":
        return reverse, reverse.detach()
    if kind == "forward_kl":
        return _kl(teacher, student), reverse.detach()
    middle = torch.logaddexp(student, teacher) - math.log(2)
    return (_kl(student, middle) + _kl(teacher, middle)) / 2, reverse.detach()


def exact(student_logits: Tensor, teacher_logits: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Over the ids that both have: a vocabulary may be padded to any size."""
    shared = min(student_logits.shape[1], teacher_logits.shape[1])
    student, teacher = (
        x[:, :shared].float().log_softmax(-1) for x in (student_logits, teacher_logits)
    )
    return divergence(student, teacher, kind)


def top_k(
    student_logits: Tensor, ids: Tensor, teacher_logprobs: Tensor, kind: str
) -> tuple[Tensor, Tensor]:
    """Over the teacher's likeliest `ids`, [rows, k], and one more outcome for all the rest."""
    unknown = ids >= student_logits.shape[1]
    student = logprobs_of(student_logits, ids.masked_fill(unknown, 0))

    def with_rest(logprobs: Tensor) -> Tensor:
        logprobs = logprobs.masked_fill(unknown, NOTHING)
        rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=SMALLEST_REST)
        return torch.cat([logprobs, rest.log()], -1)

    return divergence(with_rest(student), with_rest(teacher_logprobs), kind)


def logprobs_of(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.gather(1, ids).float() - logits.float().logsumexp(-1, keepdim=True)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)
