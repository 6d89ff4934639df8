"""What `torch.cuda` reports of the simulated card, and the operations that a CPU lacks."""

import warnings
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from llm.modeling.hub.hub_kernels import refusing_downloads

NAME = "Simulated GPU"


def enable(shim, capability, memory):
    # It looks for a real driver as it is imported, and so does transformers.
    with refusing_downloads(), warnings.catch_warnings(action="ignore"):
        import bitsandbytes  # noqa: F401

    torch._dynamo.config.disable = True  # bitsandbytes compiles its portable kernels
    shim.install()
    _describe_card(capability, memory)
    _add_operations(capability)


def _describe_card(capability, memory):
    def returning(value):
        return lambda *_, **__: value

    card = SimpleNamespace(
        name=NAME,
        total_memory=memory,
        major=capability[0],
        minor=capability[1],
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    idle = ("_lazy_init", "set_device", "synchronize", "empty_cache", "manual_seed_all")
    answers = dict.fromkeys((*idle, "reset_peak_memory_stats"))
    answers |= dict.fromkeys(("current_device", "_exchange_device", "_maybe_exchange_device"), 0)
    answers |= dict.fromkeys(("max_memory_allocated", "memory_allocated", "memory_reserved"), 0)
    answers |= {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": capability,
        "get_device_properties": card,
        "get_device_name": NAME,
        "mem_get_info": (memory, memory),
    }
    vars(torch.cuda).update({name: returning(value) for name, value in answers.items()})
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)


def _add_operations(capability):
    global _library  # its kernels go when it is freed
    _library = torch.library.Library("aten", "IMPL")

    def attend(query, key, value, *args, **options):
        if capability < (8, 0):
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        return _flash_forward(query, key, value, *args, **options)

    def multiply(left, right, dtype):
        assert left.dtype == right.dtype != dtype == torch.float32
        return (left.cpu().float() @ right.cpu().float()).to(left.device)

    def softmax(x, dim, widens):
        """Only CUDA's takes fp16 and gives fp32."""
        return x.cpu().float().softmax(dim).to(x.device, torch.float32 if widens else x.dtype)

    def clone_storage(storage):
        empty = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
        return empty.untyped_storage().copy_(storage)

    torch.UntypedStorage.clone = clone_storage
    host = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    operations = {
        "_flash_attention_forward": attend,
        "_flash_attention_backward": _flash_backward,
        "_fused_rms_norm": _norm_forward,
        "_fused_rms_norm_backward": _norm_backward,
        "_softmax": softmax,
        "_convert_weight_to_int4pack": _pack_int4,
        "_weight_int4pack_mm": _int4_matmul,
        "convolution": _through_host(torch.ops.aten.convolution),
        "convolution_backward": _through_host(torch.ops.aten.convolution_backward),
        "mm.dtype": multiply,
        "histc": lambda x, *args: x.cpu().float().histc(*args).to(x),  # CUDA's takes integers
    }
    for kind in ("source_Storage", "source_Storage_storage_offset"):  # these change no device
        setter = getattr(torch.ops.aten.set_, kind)
        operations[f"set_.{kind}"] = lambda *args, setter=setter: setter.redispatch(host, *args)
    with warnings.catch_warnings(action="ignore"):
        for name, operation in operations.items():
            _library.impl(name, operation, "CUDA", allow_override=True)


def _on_host(*tensors):
    return (tensor.detach().cpu().float() for tensor in tensors)


def _through_host(operation):
    """For an operation that torch would hand to cuDNN."""

    def run(*args):
        (kind,) = {(x.device, x.dtype) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        results = operation(*tree_map_only(torch.Tensor, lambda x: x.cpu().float(), args))
        return tree_map_only(torch.Tensor, lambda x: x.to(*kind), results)

    return run


def _norm_forward(x, shape, gain, epsilon):
    assert x.dtype == gain.dtype and x.device == gain.device
    wide, gain = _on_host(x, gain)
    inverse = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * inverse * gain).to(x), inverse.to(x.device)


def _norm_backward(grad, x, shape, inverse, gain, wanted):
    grad, wide, inverse, gain = _on_host(grad, x, inverse, gain)
    unit, scaled = wide * inverse, grad * gain
    grad_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    return grad_x.to(x), (grad * unit).flatten(0, -2).sum(0).to(x)


def _pack_int4(pairs, tiles):
    """The real one has this shape, and another order inside it."""
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and tiles in (2, 4, 8)
    return pairs.clone().view(torch.int32).view(len(pairs) // 8, -1, 32, tiles // 2)


def _int4_matmul(x, packed, group_size, factors):
    if torch.cuda.get_device_capability() < (8, 0):
        raise RuntimeError("_weight_int4pack_mm_cuda is not available for build.")
    assert x.dtype == factors.dtype == torch.bfloat16 and group_size in (32, 64, 128, 256)
    assert all(each.is_cuda and each.is_contiguous() for each in (x, packed, factors))
    pairs = packed.cpu().view(len(packed) * 8, -1).view(torch.uint8)
    levels = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), -1, group_size).float()
    rows, factors = _on_host(x, factors.transpose(0, 1))
    return (rows @ ((levels - 8) * factors[..., :1] + factors[..., 1:]).flatten(1).T).to(x)


def _scores(query, key, cu_q, cu_k, scale, window):
    """Each sequence's queries, its keys, and their masked scores as [heads, queries, keys]."""
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        past = (d - c) - (b - a)  # flash attention aligns the causal mask to the last key
        seen = torch.ones(b - a, d - c, dtype=torch.bool).tril(past)
        if window is not None and window >= 0:
            seen = seen.triu(past - window)
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
        yield slice(a, b), slice(c, d), scores.masked_fill(~seen, -torch.inf)


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, _, **options):
    assert causal or options["window_size_right"] == 0
    assert not dropout and query.shape[-1] % 8 == 0
    assert query.dtype == key.dtype == value.dtype != torch.float32
    assert all(x.is_cuda and x.stride(-1) == 1 for x in (query, key, value, cu_q, cu_k))
    assert cu_q.dtype == cu_k.dtype == torch.int32
    assert (cu_q[-1], cu_k[-1]) == (len(query), len(key))
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    q, k, v = _on_host(query, key, value)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    parts = list(_scores(q, k, cu_q, cu_k, options["scale"], options.get("window_size_left")))
    output = torch.cat([torch.einsum("hqk,khd->qhd", s.softmax(-1), v[at]) for _, at, s in parts])
    sums = torch.cat([scores.logsumexp(-1) for *_, scores in parts], 1).to(query.device)
    return output.to(query), sums, *(query.new_empty(0) for _ in range(3))


def _flash_backward(grad, query, key, value, output, sums, cu_q, cu_k, *_, scale, **options):
    """Like the real kernel, it trusts the output and the log-sum-exp that it is given."""
    assert grad.dtype == query.dtype == output.dtype and sums.dtype == torch.float32
    grad, q, k, v, output, sums = _on_host(grad, query, key, value, output, sums)
    groups = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores in _scores(q, k, cu_q, cu_k, scale, options.get("window_size_left")):
        w = (scores - sums[:, rows, None]).exp()
        grad_w = torch.einsum("qhd,khd->hqk", grad[rows], v[keys])
        grad_scores = w * (grad_w - (grad[rows] * output[rows]).sum(-1).T[..., None]) * scale
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[rows])
        grad_v[keys] = torch.einsum("hqk,qhd->khd", w, grad[rows])
    summed = (x.unflatten(1, (-1, groups)).sum(2).to(query) for x in (grad_k, grad_v))
    return grad_q.to(query), *summed
