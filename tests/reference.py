"""BLT as the paper writes it: one document, dense masks and loops. The tuned code must equal this."""

import torch
import torch.nn.functional as F

PRIMES = (1000000007, 5915587277)


def attention(q, k, v, visible):
    """[n, heads, d] each, and a dense [queries, keys] mask."""
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def causal_mask(lengths, window):
    segment = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    age = torch.arange(len(segment))[:, None] - torch.arange(len(segment))
    return (segment[:, None] == segment) & (age >= 0) & (age < (window or len(segment)))


def norm(x, layer):
    return x / (x.square().mean(-1, keepdim=True) + layer.eps).sqrt() * layer.weight


def rope(x, theta):
    angles = torch.arange(len(x))[:, None, None] * theta ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack(
        [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], -1
    ).flatten(-2)


def block(x, layer):
    config = layer.config
    parts = (norm(x, layer.attention_norm) @ layer.qkv.weight.T).split(
        [config.width, *[config.key_width] * 2], 1
    )
    q, k, v = (part.unflatten(1, (-1, config.head_width)) for part in parts)
    if config.qk_norm:
        q, k = (each / (each.square().mean(-1, keepdim=True) + config.norm_eps).sqrt() for each in (q, k))
    q, k = rope(q, config.rope_theta), rope(k, config.rope_theta)
    x = x + attention(q, k, v, causal_mask([len(x)], config.window)).flatten(1) @ layer.out.weight.T
    gate, up = (norm(x, layer.ffn_norm) @ layer.gate_up.weight.T).chunk(2, 1)
    return x + (F.silu(gate) * up) @ layer.down.weight.T


def cross_attention(x, other, visible, layer):
    q = norm(x, layer.query_norm) @ layer.q.weight.T
    k, v = (norm(other, layer.key_norm) @ layer.kv.weight.T).chunk(2, 1)
    attended = attention(*(part.unflatten(1, (layer.heads, -1)) for part in (q, k, v)), visible)
    return layer.residual_scale * x + attended.flatten(1) @ layer.out.weight.T


def ngram_row(ids, position, size, prime, rows):
    gram = ([0] * size + ids[: position + 1])[-size:]
    return ((sum(each * prime**power for power, each in enumerate(gram)) + 2**63) % 2**64 - 2**63) % rows


def blt_logits(model, ids, ends):
    config, encoder, decoder = model.config, model.encoder, model.decoder
    ngrams, k, width = config.ngrams, config.cross_attention.k, config.encoder.width
    kinds = [(prime, size) for prime in PRIMES[: ngrams.functions] for size in ngrams.sizes]
    x = encoder.embedding.ids.weight[ids]
    for table, (prime, size) in zip(encoder.embedding.hash_tables, kinds, strict=True):
        x = x + table.weight[[ngram_row(ids, i, size, prime, ngrams.rows) for i in range(len(ids))]]
    x = x / (len(kinds) + 1 if ngrams.average else 1)

    own = torch.tensor([sum(ends[:i]) for i in range(len(ids))])
    read = torch.tensor([sum(ends[: i + 1]) - 1 for i in range(len(ids))])
    patch_of_slot = torch.arange(sum(ends)).repeat_interleave(k)
    patches, crossings = None, iter(encoder.cross_attention)
    for index, layer in enumerate(encoder.transformer.layers):
        x = block(x, layer)
        if index + 1 < config.encoder.layers and config.cross_attention.encoder != "all":
            continue
        if patches is None and config.pooling == "learned":
            patches = encoder.queries.weight.flatten().repeat(sum(ends), 1)
        elif patches is None:
            pool = torch.amax if config.pooling == "max" else torch.mean
            patches = (
                torch.stack([pool(x[own == j], 0) for j in range(sum(ends))])
                @ encoder.patch_projection.weight.T
            )
        if crossing := next(crossings, None):
            patches = cross_attention(patches.view(-1, width), x, patch_of_slot[:, None] == own, crossing)
            patches = patches.view(sum(ends), -1)

    if model.latent.projection:
        patches = patches @ model.latent.projection.weight.T
    for layer in model.latent.transformer.layers:
        patches = block(patches, layer)

    patches, crossings = (
        patches @ decoder.patch_projection.weight.T,
        iter(decoder.cross_attention[: config.decoder_cross_layers]),
    )
    if config.cross_attention.decoder == "none":
        x = x + patches[read]
    for layer in decoder.transformer.layers:
        if crossing := next(crossings, None):
            x = cross_attention(x, patches.view(-1, width), read[:, None] == patch_of_slot, crossing)
        x = block(x, layer)
    return norm(x, decoder.norm) @ decoder.head.weight.T
