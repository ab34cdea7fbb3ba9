"""Flash attention and the fused RMSNorm in plain torch, with the real kernels' demands."""

import torch

from tests.simulated_gpu.native import report

_library = torch.library.Library("aten", "IMPL")


def _check(q, k, v, offsets):
    assert q.dtype in (torch.bfloat16, torch.float16), "FlashAttention only support fp16 and bf16 data type"
    assert q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype"
    assert q.shape[-1] % 8 == 0, "head_size must be a multiple of 8"
    assert all(each.stride(-1) == 1 for each in (q, k, v)), "the last dimension must be contiguous"
    assert offsets.dtype == torch.int32, "cu_seqlens must have dtype int32"
    assert offsets.is_cuda, "cu_seqlens must be on CUDA"


def _by_head(q, *others):
    """Each as [heads of q, n, width], in fp32."""
    return (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in (q, *others))


def _scores(queries, keys, offsets, longest, scale, left, right):
    assert right == 0, "only causal attention is simulated"
    places = torch.arange(queries.shape[1], device=queries.device)
    segment, age = torch.searchsorted(offsets.long(), places, right=True), places[:, None] - places
    in_view = (segment[:, None] == segment) & (age >= 0) & (age <= (left if left >= 0 else longest))
    return (queries @ keys.mT * scale).masked_fill(~in_view, -torch.inf)


def _forward(q, k, v, offsets, _, longest, *__, scale=None, window_size_left, window_size_right, **___):
    _check(q, k, v, offsets)
    report("flash", "forward")
    with torch.autocast("cuda", enabled=False):
        (queries, keys, values), scale = _by_head(q, k, v), scale or q.shape[-1] ** -0.5
        scores = _scores(queries, keys, offsets, longest, scale, window_size_left, window_size_right)
        out = torch.empty_like(q).copy_((scores.softmax(-1) @ values).transpose(0, 1))
        return out, scores.logsumexp(-1), *(q.new_empty(0) for _ in range(3))


def _backward(
    grad, q, k, v, out, log_sums, offsets, _, longest, *__, scale=None, window_size_left, window_size_right
):
    _check(q, k, v, offsets)
    with torch.autocast("cuda", enabled=False):
        (queries, keys, values, grad, out), scale = _by_head(q, k, v, grad, out), scale or q.shape[-1] ** -0.5
        scores = _scores(queries, keys, offsets, longest, scale, window_size_left, window_size_right)
        weights = (scores - log_sums[..., None]).exp()
        of_scores = weights * (grad @ values.mT - (grad * out).sum(-1, keepdim=True)) * scale
        grads = (of_scores @ keys, of_scores.mT @ queries, weights.mT @ grad)
        return tuple(
            torch.empty_like(x).copy_(each.transpose(0, 1).unflatten(1, (x.shape[1], -1)).sum(2))
            for each, x in zip(grads, (q, k, v), strict=True)
        )


def _norm(x, shape, weight, eps):
    assert len(shape) == 1, "only a norm over the last dimension is simulated"
    scale = (x.float().square().mean(-1, keepdim=True) + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    return (x * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _norm_backward(grad, x, _, scale, weight, wanted):
    normal, of_normal = x * scale, grad.float() * (1 if weight is None else weight)
    of_x = (of_normal - normal * (of_normal * normal).mean(-1, keepdim=True)) * scale
    of_weight = (grad * normal).reshape(-1, x.shape[-1]).sum(0)
    return tuple(
        each.to(x.dtype) if is_wanted else None
        for each, is_wanted in zip((of_x, of_weight), wanted, strict=True)
    )


def install():
    _library.impl("_fused_rms_norm", _norm, "CUDA")
    _library.impl("_fused_rms_norm_backward", _norm_backward, "CUDA")
    _library.impl("_flash_attention_forward", _forward, "CUDA")
    _library.impl("_flash_attention_backward", _backward, "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")
