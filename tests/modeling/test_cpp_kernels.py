"""The CPU's C++ kernels against torch, and whole steps with them against stock transformers."""

import json

import pytest
import torch
from torch.nn import functional as F

from llm.data.batching.layout import Layout
from llm.families.table import MODEL_SPECS
from llm.modeling.ops import selection
from llm.modeling.ops.cpu import library, ops
from llm.modeling.ops.portable import TORCH_OPS
from llm.modeling.ops.selection import ModelSizes, wrong_operation
from tests.inference.test_engine import MODELS, PROMPTS, replies, stock_reply
from tests.modeling.test_gradient_checkpointing import saved_bytes
from tests.modeling.test_parity import ROWS, WAYS, our_step
from tests.support import tiny
from tests.support.stock import assert_same_step, one_step_trainer, run_step, stock_step, with_lora

INSTRUCTIONS = library.instruction_set()
DTYPES = [torch.float32, *[torch.bfloat16] * (INSTRUCTIONS == library.AVX512_BF16)]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(not INSTRUCTIONS, reason="there are no kernels for this CPU")


@pytest.fixture(autouse=True)
def on_tiny_models_and_any_cpu(monkeypatch):
    monkeypatch.setattr(selection, "MIN_CPP_WIDTH", 0)
    monkeypatch.setattr(selection, "cpp_ops", selection.cpp_ops.__wrapped__)
    monkeypatch.setattr(ops, "_is_amd", lambda: True)
    torch.manual_seed(0)


@pytest.fixture
def kernels():
    built = ops.CppOps(INSTRUCTIONS)
    built.has_own_matmul = True
    return built


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_near(found, expected):
    assert (found.double() - expected).norm() <= TOLERANCE[found.dtype] * expected.norm()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_they_pass_their_check_at_odd_sizes(dtype, kernels, threads):
    sizes = ModelSizes(3, 1, 22, 1001, 8193, "gelu_tanh")
    assert wrong_operation(kernels, CPU, dtype, sizes) is None


@pytest.mark.thorough
@pytest.mark.parametrize("instructions", [library.AVX2, library.AVX512], ids=["avx2", "avx512"])
def test_the_builds_for_older_cpus_pass_too(instructions):
    if not INSTRUCTIONS.startswith(instructions):
        pytest.skip("this CPU is older")
    for sizes in (
        ModelSizes(3, 1, 22, 1001, 8193, "gelu_tanh"),
        ModelSizes(4, 2, 64, 96, 64, "silu"),
    ):
        assert wrong_operation(ops.CppOps(instructions), CPU, torch.float32, sizes) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "depths", "columns"),
    [(16, [1], 1), (49, [33, 7], 65), (97, [2048, 2101, 4], 130), (1601, [18], 47)],
)
def test_matmul_takes_any_shape_and_layout(rows, depths, columns, dtype, kernels, threads):
    def draw(height, width, is_transposed, dtype):
        """Inside a larger tensor of NaN, which shows any read beyond its edges."""
        shape = (width, height) if is_transposed else (height, width)
        inner = F.pad(torch.randn(shape), (1, 1, 1, 1), value=torch.nan).to(dtype)[1:-1, 1:-1]
        return inner.T if is_transposed else inner

    for layout in range(4):
        # The second term's `b` is in fp32, as LoRA's factors are.
        terms = [
            (
                draw(rows, depth, layout % 2, dtype),
                draw(depth, columns, layout // 2, torch.float32 if number == 1 else dtype),
            )
            for number, depth in enumerate(depths)
        ]
        bias, frame = torch.randn(columns), torch.zeros(rows + 2, columns + 2, dtype=dtype)
        output = kernels.matmul(frame[1:-1, 1:-1], terms, bias, 0.5)
        assert_near(output, 0.5 * sum(a.double() @ b.double() for a, b in terms) + bias)
        output.zero_()
        assert not frame.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(129, 2), (200, 7), (256, 32), (333, 128), (9, 300)]
)
def test_weight_gradients_are_the_kernels_own(
    outputs, inputs, dtype, kernels, threads, monkeypatch
):
    monkeypatch.delattr(type(TORCH_OPS), "matmul")
    grad, x = torch.randn(601, outputs).to(dtype), torch.randn(601, inputs).to(dtype)
    for wanted in (torch.float32, dtype):
        found = kernels.weight_gradient(grad, x, wanted)
        assert found.is_contiguous() and found.dtype == wanted
        assert_near(found, grad.double().T @ x.double())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 1, 64, 65, 150])
def test_attention_equals_sdpa_under_the_trees_mask(window, dtype, kernels, threads):
    layout = Layout(prefix=67)
    root = layout.add(129)
    child = layout.add(1, root)
    for length, ancestors in ((64, child), (35, root), (70, ()), (3, child)):
        layout.add(length, ancestors)
    mask = torch.zeros(layout.length, layout.past + layout.length, dtype=torch.bool)
    for number, segment in enumerate(layout.segments):
        seen = [*range(layout.past), *(layout.past + layout.places((*segment.ancestors, number)))]
        for token in range(segment.length):
            before = seen[: len(seen) - segment.length + token + 1]
            mask[segment.start + token, before[-(window or len(before)) :]] = True
    shapes = [(layout.length, 6, 24), *[(layout.past + layout.length, 2, 24)] * 2]
    inputs = [(2 * torch.randn(shape)).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    grad = torch.randn(shapes[0]).to(dtype)

    found = kernels.attention_for(inputs[0])(*inputs, layout, 0.3, window)
    expected = F.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in exact), mask, scale=0.3, enable_gqa=True
    ).transpose(0, 1)
    assert_near(found, expected)
    found_grads = torch.autograd.grad(found, inputs, grad)
    expected_grads = torch.autograd.grad(expected, exact, grad.double())
    assert_near(*(torch.cat([g.flatten() for g in each]) for each in (found_grads, expected_grads)))


def test_attention_takes_extreme_scores(kernels):
    layout = Layout()
    layout.add(70)
    inputs = [(size * torch.randn(70, 1, 22)).requires_grad_() for size in (1e6, 1e6, 1)]
    found = kernels.attention_for(inputs[0])(*inputs, layout, 0.3, None)
    expected = F.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in inputs), is_causal=True, scale=0.3
    ).transpose(0, 1)
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(y.sum(), inputs[2])[0] for y in (found, expected)))


def test_the_loss_takes_extreme_logits(kernels):
    logits, targets = 300 * torch.randn(5, 9001), torch.tensor([9000, 1, 0, 4, 5])
    logits[0, :8500], logits[3, 9], logits[4, 9] = -torch.inf, torch.nan, torch.inf
    exact = TORCH_OPS.cross_entropy(logits[:3].clone(), targets[:3], 1.0)
    torch.testing.assert_close(kernels.cross_entropy(logits[:3], targets[:3], 1.0), exact)
    for row in (3, 4):  # the step must be skipped, as with torch's loss
        assert not kernels.cross_entropy(logits[row, None], targets[row, None], 1.0)[0].isfinite()
    with pytest.raises(IndexError):
        kernels.cross_entropy(logits[:1], torch.tensor([9001]), 1.0)


def cases():
    """Each family once, with the ways and methods in turn. All but a few are `thorough`."""
    ways = [way for way in WAYS if "stock" not in way]
    for number, family in enumerate(tiny.CONFIGS):
        is_usual = family in ("llama", "qwen2", "mistral", "gemma3_text", "gpt2", "qwen3_moe")
        for lora in (False, True):
            way = ways[(2 * number + lora) % len(ways)]
            yield pytest.param(family, lora, way, marks=[] if is_usual else pytest.mark.thorough)


@pytest.mark.parametrize(("family", "lora", "way"), list(cases()))
def test_a_step_equals_stock(family, lora, way, tmp_path):
    model = with_lora(tiny.model(family)) if lora else tiny.model(family)
    stock = stock_step(model, ROWS)
    assert_same_step(our_step(model, tmp_path, way), stock, tolerance=2e-5)
    execution = json.loads((tmp_path / "run.json").read_text())["execution"]
    assert execution["kernels"] == ("c++" if execution["chunked_loss"] else "torch")
    assert execution["chunked_loss"] or family not in MODEL_SPECS


@pytest.mark.skipif(len(DTYPES) == 1, reason="this CPU has no bf16")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_bf16_step_is_near_the_stock_step_in_fp32(lora, tmp_path):
    model = with_lora(tiny.model("qwen2")) if lora else tiny.model("qwen2")
    stock = stock_step(model, ROWS)
    trainer = one_step_trainer(model, ROWS, tmp_path, bf16=True)
    assert_same_step(run_step(trainer), stock, tolerance=0.05)
    assert trainer.runner.kernels.name == "c++"


def test_a_norms_output_is_not_saved_unless_it_was_changed(tmp_path, monkeypatch):
    model = with_lora(tiny.model())
    recomputed = saved_bytes(one_step_trainer(model, ROWS, tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(ops.CppOps, "has_cheap_norm", False)
        assert recomputed < 0.95 * saved_bytes(one_step_trainer(model, ROWS, tmp_path))
    model.get_decoder().layers[1].input_layernorm.register_forward_hook(lambda _, x, y: y.mul_(2))
    assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path)), stock_step(model, ROWS))


@pytest.mark.parametrize("fault", ["is not installed", "cannot compile", "differs"])
def test_without_working_kernels_a_run_uses_torch_and_says_so(fault, tmp_path, monkeypatch):
    if fault == "differs":
        monkeypatch.setattr(ops.CppOps, "gate", lambda _, activation, gate, up: gate * up)
    else:
        monkeypatch.setenv("CXX", "false" if fault == "cannot compile" else "no-such-compiler")
        monkeypatch.setattr(ops, "load_library", library.Library)
    model = tiny.model()
    assert_same_step(run_step(one_step_trainer(model, ROWS, tmp_path)), stock_step(model, ROWS))
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["execution"]["kernels"] == "torch"
    assert any(fault in fallback for fallback in record["fallbacks"])


def test_a_build_is_cached_and_a_cache_that_is_broken_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "kernels.cpp").write_text('extern "C" int nothing() { return 0; }')
    monkeypatch.setattr(library, "_SOURCES", tmp_path)
    builds, real = [], library._compile
    monkeypatch.setattr(library, "_compile", lambda *args: builds.append(1) or real(*args))

    def builds_after_using(cache):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        library.Library(INSTRUCTIONS).call("nothing", [])
        return len(builds)

    assert builds_after_using("good") == builds_after_using("good") == 1
    (built,) = (tmp_path / "good").rglob("*.so")
    damaged = tmp_path / "damaged" / built.relative_to(tmp_path / "good")
    damaged.parent.mkdir(parents=True)
    damaged.touch()
    assert builds_after_using("damaged") == builds_after_using("damaged") == 2
    assert builds_after_using("kernels.cpp") == 3  # a file, so nothing can be written under it


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "size"), [(2, 64), (6, 22)])
def test_decoding_attention_reads_only_each_requests_slots(heads, size, dtype, kernels, threads):
    lengths = torch.tensor([1, 16, 17, 300, 5])
    slots = torch.randperm(400)[: lengths.sum()]
    query = 3 * torch.randn(len(lengths), heads, size).to(dtype)
    cache = torch.full((400, 2, 2, size), torch.nan, dtype=dtype)
    cache[slots] = torch.randn_like(cache[slots])
    cache[slots[-2], 0] = torch.nan
    starts = F.pad(lengths.cumsum(0), (1, 0))
    *found, damaged = kernels.decoding_attention_for(query)(query, cache, slots, starts, 0.2)
    for output, q, own in zip(found, query.double(), slots.split(lengths.tolist()), strict=False):
        k, v = cache[own].double().permute(1, 2, 0, 3)
        expected = F.scaled_dot_product_attention(q[:, None], k, v, scale=0.2, enable_gqa=True)
        assert_near(output, expected[:, 0])
    assert damaged.isnan().all()


@pytest.mark.parametrize("name", ["lora", "gemma3_text", "prefix"])
def test_greedy_replies_equal_stock(name):
    model = MODELS[name]()
    found, _ = replies(model, PROMPTS[:4], max_new_tokens=4)
    assert [reply.tokens for reply in found] == [stock_reply(model, p, 4) for p in PROMPTS[:4]]
