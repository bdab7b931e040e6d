"""Stand-ins for the kernels that only Paddle's CUDA build has.

Each refuses what the kernel's source refuses or would misread, and is written apart from fleetx's
reference implementations. Paddle's own binding checks the arguments first.
"""

import functools
from collections import Counter

import paddle
from paddle import _C_ops

SIXTEEN_BITS = {paddle.float16, paddle.bfloat16}
calls = Counter()
_stand_ins = {}
_card = None


def install(card):
    global _card
    _card = card
    for name, stand_in in _stand_ins.items():
        setattr(_C_ops, name, functools.partial(_call, getattr(_C_ops, name), name, stand_in))
    _C_ops.masked_fill = functools.partial(_masked_fill, _C_ops.masked_fill)
    _C_ops.layer_norm = functools.partial(_layer_norm, _C_ops.layer_norm)
    _C_ops.linear_v2 = functools.partial(_linear, _C_ops.linear_v2)
    _C_ops.cross_entropy_with_softmax = functools.partial(
        _cross_entropy, _C_ops.cross_entropy_with_softmax
    )


def _call(binding, name, stand_in, *arguments):
    tensors = [x for x in arguments if isinstance(x, paddle.Tensor)]
    require(all(x.place.is_custom_place() for x in tensors), "a tensor is not on the GPU")
    if not calls[name]:
        try:
            with paddle.no_grad():
                binding(*arguments)
        except RuntimeError as error:  # the arguments were right if it came to look for a kernel
            if "is not registered" not in str(error):
                raise
    calls[name] += 1
    with paddle.amp.auto_cast(enable=False):
        return stand_in(*arguments)


def stands_in(function):
    _stand_ins[function.__name__] = function
    return function


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _one_type(*tensors):
    require(len({x.dtype for x in tensors}) == 1, "the inputs' types differ")
    return tensors[0].dtype


def _by_head(x, heads):
    """In float32, as [batch, heads, length, size]."""
    return x.astype("float32").transpose([0, 2, 1, 3]).repeat_interleave(heads // x.shape[2], 1)


def _scores(q, k, v, scale, hidden_from):
    """Causal. `hidden_from[batch, 1, keys, 1]` is the first query that no longer sees a key."""
    require(q.ndim == k.ndim == v.ndim == 4, "inputs are [batch, length, heads, size]")
    require(q.shape[2] % k.shape[2] == 0 and k.shape == v.shape, "the heads do not match")
    require(q.shape[3] % 8 == 0, "the head size must be a multiple of 8")
    _one_type(q, k, v)
    places = paddle.arange(q.shape[1], dtype="int32")
    seen = (places[:, None] >= places[None])[None, None]
    if hidden_from is not None:
        seen = seen & (places[None, None, :, None] < hidden_from.transpose([0, 1, 3, 2]))
    q, k = (_by_head(x, q.shape[2]) for x in (q, k))
    return paddle.matmul(q, k, transpose_y=True) * scale + seen.astype("float32").log()


def _attention(q, k, v, dropout, scale, hidden_from=None):
    """The result, the logs of the softmaxes' sums, and dropout's factors in place of its seed."""
    scores = _scores(q, k, v, scale, hidden_from)
    kept = paddle.nn.functional.dropout(paddle.ones_like(scores), dropout)
    out = paddle.matmul(paddle.nn.functional.softmax(scores) * kept, _by_head(v, q.shape[2]))
    logs = scores.detach().logsumexp(3)
    if padding := -q.shape[1] % 128:  # which the kernel leaves unwritten
        logs = paddle.concat([logs, paddle.full([*logs.shape[:2], padding], float("nan"))], 2)
    return out.transpose([0, 2, 1, 3]).contiguous().astype(q.dtype), logs, kept


def _require_flash(q, mask, causal, is_test):
    require(q.dtype in SIXTEEN_BITS, f"flash attention has no kernel for {q.dtype}")
    require(_card.capability >= (8, 0), "flash attention needs sm_80")
    largest = 256 if _card.capability in ((8, 0), (9, 0)) else 192
    require(q.shape[-1] <= largest, "the head is too large for flash attention's backward")
    require(causal and mask is None and not is_test, "this form is not simulated")


@stands_in
def flash_attn(q, k, v, seed, mask, dropout, causal, return_softmax, is_test, rng_name):
    _require_flash(q, mask, causal, is_test)
    return _attention(q, k, v, dropout, q.shape[3] ** -0.5)[0], None, None, None


@stands_in
def flashmask_attention(q, k, v, rows, seed, dropout, causal, return_softmax, is_test, rng_name):
    _require_flash(q, None, causal, is_test)
    require(rows.dtype == paddle.int32, "startend_row_indices must be int32")
    require(rows.shape == [k.shape[0], 1, k.shape[1], 1], "startend_row_indices has another shape")
    out, logs, kept = _attention(q, k, v, dropout, q.shape[3] ** -0.5, rows)
    return out, None, logs, kept


@stands_in
def flashmask_attention_grad(q, k, v, rows, out, logs, kept, d_out, dropout, causal):
    """As FlashAttention-2 does it, from the given result and logs."""
    _require_flash(q, None, causal, False)
    (batch, length, heads, size), dtype = q.shape, _one_type(q, out, d_out)
    require(out.shape == d_out.shape == q.shape, "the result and its gradient must be as q")
    require(logs.dtype == paddle.float32, "softmax_lse must be float32")
    require(logs.shape == [batch, heads, -(-length // 128) * 128], "softmax_lse lacks its padding")
    weights = (_scores(q, k, v, size**-0.5, rows) - logs[:, :, :length].unsqueeze(3)).exp()
    group = heads // k.shape[2]
    q, k, v, out, d_out = (_by_head(x, heads) for x in (q, k, v, out, d_out))
    d_weights = paddle.matmul(d_out, v, transpose_y=True) * kept
    d_scores = weights * (d_weights - (out * d_out).sum(3, keepdim=True)) * size**-0.5
    d_k, d_v = (
        paddle.matmul(x, y, transpose_x=True).reshape([batch, -1, group, length, size]).sum(2)
        for x, y in ((d_scores, q), (weights * kept, d_out))
    )
    gradients = paddle.matmul(d_scores, k), d_k, d_v
    return [x.transpose([0, 2, 1, 3]).contiguous().astype(dtype) for x in gradients]


@stands_in
def memory_efficient_attention(q, k, v, *options):
    *unused, _, _, causal, dropout, scale, is_test = options
    require(causal and not is_test and unused == [None] * 5, "this form is not simulated")
    require((5, 0) <= _card.capability <= (9, 0), "no kernel was built for this GPU")
    require(q.dtype != paddle.bfloat16 or _card.capability >= (8, 0), "bfloat16 needs sm_80")
    require(q.shape[2] == k.shape[2], "queries and keys must have equally many heads")
    return _attention(q, k, v, dropout, scale)[0], None, None


@stands_in
def fused_rms_norm_ext(x, scale, epsilon):
    require(paddle.float16 not in (x.dtype, scale.dtype), "there is no kernel for float16")
    require(x.ndim == 2 and scale.shape == x.shape[1:], "it takes a matrix, and a row's scales")
    wide = x.astype("float32")
    factor = ((wide * wide).sum(1, keepdim=True) / x.shape[1] + epsilon) ** -0.5
    return (wide * factor * scale.astype("float32")).astype(scale.dtype), factor.flatten()


@stands_in
def fused_rotary_position_embedding(q, k, v, sin, cos, positions, neighbours, time_major, base):
    require((k, v, positions) == (None,) * 3 and not time_major, "this form is not simulated")
    require(q.ndim == 4 and q.shape[3] % 2 == 0, "q is [batch, length, heads, an even size]")
    require(sin.shape == cos.shape == [1, q.shape[1], 1, q.shape[3]], "sin and cos do not fit q")
    dtype, size = _one_type(q, sin, cos), q.shape[3]
    q, sin, cos = (x.astype("float32") for x in (q, sin, cos))
    pairs = q.reshape([*q.shape[:3], *([size // 2, 2] if neighbours else [2, size // 2])])
    first, second = pairs.unbind(axis := 4 if neighbours else 3)
    turned = paddle.stack([-second, first], axis).reshape(q.shape)
    return (q * cos + turned * sin).astype(dtype), None, None


@stands_in
def swiglu(x, y):
    require(y is None and x.shape[-1] % 2 == 0, "the last axis must hold two halves")
    gate, up = x.astype("float32").chunk(2, -1)
    return (gate * gate.sigmoid() * up).astype(x.dtype)


@stands_in
def fused_linear_param_grad_add(x, dy, d_weight, d_bias, multi_precision, has_bias):
    require(d_bias is None and not has_bias, "this form is not simulated")
    dtype = _one_type(x, dy)
    require(d_weight.dtype == (paddle.float32 if multi_precision else dtype), "wrong d_weight type")
    require(x.shape[:-1] == dy.shape[:-1], "x and dy must have the same rows")
    require(d_weight.shape == [x.shape[-1], dy.shape[-1]], "d_weight has another shape")
    require(d_weight.is_contiguous(), "the sum would go to a contiguous copy")
    x, dy = (rows.astype("float32").flatten(0, -2) for rows in (x, dy))
    return d_weight.add_(paddle.matmul(x, dy, transpose_x=True).astype(d_weight.dtype)), None


def _cross_entropy(kernel, logits, labels, *options):
    require(logits.dtype != paddle.bfloat16, "there is no kernel for bfloat16")
    calls["cross_entropy_with_softmax"] += 1
    return kernel(logits, labels, *options)


def _masked_fill(kernel, x, mask, value):
    """The GPU's kernel lines the shapes up from the left, and takes a shortcut where they agree."""
    if mask.ndim < x.ndim and mask.shape == x.shape[: mask.ndim]:
        mask = mask.reshape([*mask.shape, *[1] * (x.ndim - mask.ndim)])
    return kernel(x, mask, value)


def _layer_norm(kernel, x, scale, *options):
    """Unlike the CPU's backward kernel, the GPU's also uses a scale that is frozen."""
    if _is_on_gpu(x):
        calls["layer_norm"] += 1
        if scale.stop_gradient:
            scale = scale.detach().requires_grad_(not x.stop_gradient)
    return kernel(x, scale, *options)


def _linear(kernel, x, *others):
    if _is_on_gpu(x):
        calls["linear_v2"] += 1
    return kernel(x, *others)


def _is_on_gpu(x):
    return isinstance(x, paddle.Tensor) and x.place.is_custom_place()
