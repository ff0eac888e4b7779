"""Attention over a tree as one dense softmax, to compare the back ends with."""

import torch


def visible(tree, window=None, chunk=None):
    mask = torch.zeros(len(tree), len(tree), dtype=torch.bool)
    for path in tree.paths:
        for depth, token in enumerate(path):
            first = depth // chunk * chunk if chunk else max(0, depth + 1 - (window or len(tree)))
            mask[token, path[first : depth + 1]] = True
    return mask


def dense_attention(tree, query, key, value, sinks=None, *, scale, cap=None, **limits):
    key, value = (tensor.repeat_interleave(len(query) // len(key), 0) for tensor in (key, value))
    scores = query @ key.mT * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~visible(tree, **limits), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(tree), 1)], -1)
    return scores.softmax(-1)[..., : len(tree)] @ value


def with_gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    upstream = torch.arange(output.numel()).view(output.shape).sin().to(output)
    return [tensor.float().cpu() for tensor in (output, *torch.autograd.grad(output, leaves, upstream))]
