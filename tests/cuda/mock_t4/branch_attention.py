"""torch's two attention kernels for sequences of any lengths, written out, with their faults and limits."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.autograd.graph import saved_tensors_hooks


@contextmanager
def with_autograd():
    """Inside a kernel, the dispatcher has switched off everything above it."""
    autocast = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"Autocast{kind}")) for kind in ("CPU", "CUDA")]
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), autocast[0] | autocast[1]):
        yield


def _attend(query, key, value, query_ends, key_ends, scale, window):
    """Tensors are [tokens, heads, width] in fp32. A branch's queries are the last of its keys."""
    group, outputs = query.shape[1] // key.shape[1], []
    for (first, last), (start, end) in zip(pairwise(query_ends.tolist()), pairwise(key_ends.tolist()), strict=True):
        keys, values = (tensor[start:end].repeat_interleave(group, 1) for tensor in (key, value))
        behind = torch.arange(first - last, 0)[:, None] - torch.arange(start - end, 0)
        scores = torch.einsum("qhd,khd->hqk", query[first:last], keys) * (scale or query.shape[-1] ** -0.5)
        hidden = (behind < 0) | (behind >= (window or 2**30))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(outputs)


def _require_bounds(query, key, query_ends, key_ends, most_queries, most_keys):
    """A real kernel leaves what is beyond these unwritten, without a word."""
    assert (query_ends.dtype, key_ends.dtype) == (torch.int32, torch.int32)
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    assert query_ends.diff().max() <= most_queries <= len(query)
    assert key_ends.diff().max() <= most_keys <= len(key)
    assert query.shape[-1] % 8 == 0 and query.stride(-1) == key.stride(-1) == 1


def _forward(inputs, bounds, scale, window):
    if inputs[0].is_meta:
        return torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    _require_bounds(*inputs[:2], *bounds)
    return _attend(*(tensor.float() for tensor in inputs), *bounds[:2], scale, window).to(inputs[0].dtype).contiguous()


def _backward(grad_output, inputs, bounds, scale, window):
    if inputs[0].is_meta:
        return [torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in inputs]
    _require_bounds(*inputs[:2], *bounds)
    with with_autograd(), saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor), torch.enable_grad():
        wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
        gradients = torch.autograd.grad(_attend(*wide, *bounds[:2], scale, window), wide, grad_output.float())
    return [gradient.to(grad_output.dtype).contiguous() for gradient in gradients]


def efficient(query, key, value, bias, *arguments, scale=None, seqlen_k=None, window_size=None):
    *bounds, dropout, mask_type, _ = arguments
    assert (bias, dropout, mask_type, query.shape[2]) == (None, 0, 2, key.shape[2])
    output = _forward([query[0], key[0], value[0]], bounds, scale, window_size)
    log_sums = query.new_zeros(len(bounds[0]) - 1, query.shape[2], -(-bounds[2] // 32) * 32, dtype=torch.float32)
    unused = torch.zeros((), dtype=torch.long)
    return output[None], log_sums, unused, unused.clone(), *bounds[2:]


def efficient_backward(grad_output, query, key, value, bias, output, *arguments, scale=None, **ignored):
    """As on a real card, a window is ignored here, so its gradients are wrong."""
    gradients = _backward(grad_output[0], [query[0], key[0], value[0]], arguments[:4], scale, window=None)
    return *(gradient[None] for gradient in gradients), None


def _window(window_size_left=None, window_size_right=None):
    return None if window_size_left is None else window_size_left + 1


def flash(query, key, value, *arguments, scale=None, **sides):
    *bounds, dropout, is_causal, _ = arguments
    assert (dropout, is_causal) == (0, True) and query.dtype != torch.float32 and query.shape[-1] <= 256
    output = _forward([query, key, value], bounds, scale, _window(**sides))
    log_sums = query.new_zeros(query.shape[1], len(query), dtype=torch.float32)
    return output, log_sums, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def flash_backward(grad_output, query, key, value, output, log_sums, *arguments, scale=None, **sides):
    return tuple(_backward(grad_output, [query, key, value], arguments[:4], scale, _window(**sides)))


KERNELS = {
    "_efficient_attention_forward": efficient,
    "_efficient_attention_backward": efficient_backward,
    "_flash_attention_forward": flash,
    "_flash_attention_backward": flash_backward,
}
