"""Distillation's loss from whole logits."""

from torch.distributions import Categorical, kl_divergence


def divergence_by_hand(student_logits, teacher_logits, beta):
    student, teacher = Categorical(logits=student_logits.double()), Categorical(logits=teacher_logits.double())
    if beta in (0, 1):
        return (kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)).float()
    mixture = Categorical(logits=(beta * teacher.probs + (1 - beta) * student.probs).log())
    return (beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)).float()
