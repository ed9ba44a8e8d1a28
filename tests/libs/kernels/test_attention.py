import numpy as np
import pytest
import torch

from libs.data.forest import Branch, Forest
from libs.errors import UserError
from libs.kernels import Kernels
from libs.kernels.attention.forest import ForestAttention
from libs.kernels.attention.tiles import Tiles, cut
from libs.kernels.attention.varlen import copied_keys
from libs.kernels.attention.visibility import Visibility, positions_of

# heads, key-value heads, query and key size, value size, window
HEADS = [
    (4, 4, 16, 16, None),
    (6, 2, 16, 16, None),
    (4, 2, 16, 16, 9),
    (2, 2, 24, 16, None),
    (2, 1, 8, 16, 40),
]
OPTIONS = [{"chunk": 23}, {"softcap": 0.7}, {"sinks": True}, {"chunk": 50, "softcap": 2.0, "sinks": True}]
CPU = torch.device("cpu")


def random_forest(seed, count=8, longest=40, share=True):
    rng = np.random.default_rng(seed)
    sequences = []
    for _ in range(count):
        stem = sequences[rng.integers(len(sequences))] if sequences and rng.random() < 0.8 else []
        tail = rng.integers(0, 50, rng.integers(0, longest)).tolist()
        sequences.append((stem[: rng.integers(len(stem) + 1)] + tail) or [0])
    return forest_of(sequences, share)


def forest_of(sequences, share=True):
    return Forest.of([Branch(ids, [True] * len(ids)) for ids in sequences], share)


def fan(prefix, branches, length):
    return forest_of([[0] * prefix + [index + 1] * length for index in range(branches)])


def inputs(forest, heads, kv_heads, size, value_size, dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(forest))
    shapes = [(heads, size), (kv_heads, size), (kv_heads, value_size), (heads, value_size)]
    # Heads first, as transformers lays them out, so the kernel gets strided views.
    tensors = [torch.randn(count, len(forest), width, generator=generator) for count, width in shapes]
    return [x.to(forest.input_ids.device, dtype).transpose(0, 1).requires_grad_() for x in tensors]


def each_branch_alone(forest, q, k, v, scale, window, chunk=None, softcap=None, sinks=None):
    """Causal softmax attention, written out, on one branch's tokens at a time."""
    q, k, v = q.double(), k.double(), v.double()
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    output = q.new_zeros(len(forest), q.shape[1], v.shape[2])
    for on_branch in forest.branch_mask():
        tokens = on_branch.nonzero()[:, 0]
        visible = torch.ones(len(tokens), len(tokens), dtype=torch.bool, device=q.device).tril()
        visible = visible.triu(1 - window) if window else visible
        if chunk:
            chunks = torch.arange(len(tokens), device=q.device) // chunk
            visible &= chunks[:, None] == chunks
        scores = torch.einsum("qhd,khd->hqk", q[tokens], k[tokens]) * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        sink = scores.new_full((q.shape[1],), -torch.inf) if sinks is None else sinks.double()
        scores = torch.cat(
            [scores.masked_fill(~visible, -torch.inf), sink[:, None, None].expand(-1, len(tokens), 1)], 2
        )
        weights = scores.softmax(-1)[..., :-1]
        output = output.index_copy(0, tokens, torch.einsum("hqk,khd->qhd", weights, v[tokens]))
    return output


def attention_of(forest, **options):
    return ForestAttention(forest.segments, forest.position_ids.device, **options)


def check(forest, heads, dtype=torch.float64, tolerance=1e-12, kernels=None, attend=None, **options):
    *sizes, window = heads
    *leaves, gradient = q, k, v, _ = inputs(forest, *sizes, dtype)
    if options.get("sinks"):
        options["sinks"] = torch.linspace(-1, 3, sizes[0]).to(q).requires_grad_()
        leaves.append(options["sinks"])
    actual = (attend or attention_of(forest, kernels=kernels))(q, k, v, scale=0.11, window=window, **options)
    expected = each_branch_alone(forest, q, k, v, 0.11, window, **options)
    assert actual.dtype == dtype
    got = [actual, *torch.autograd.grad(actual, leaves, gradient)]
    wanted = [expected, *torch.autograd.grad(expected, leaves, gradient.double())]
    for name, a, b in zip(["output", "dq", "dk", "dv", "dsinks"], got, wanted, strict=False):
        # A query that sees one key has a gradient of exactly 0: the difference of two terms of the incoming one's size.
        assert (a.double() - b).norm() <= tolerance * (b if b.any() else gradient).double().norm(), name


@pytest.fixture(params=["tiles", "blocks", "streamed"])
def cpu_path(request, monkeypatch):
    monkeypatch.setattr(ForestAttention, "_choose", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize("heads", HEADS)
@pytest.mark.parametrize("share", [True, False])
def test_output_and_gradients_are_those_of_each_branch_alone(heads, share, cpu_path):
    for seed in range(6):
        check(random_forest(seed, longest=[5, 40, 120][seed % 3], share=share), heads)


@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
def test_chunks_caps_and_sinks_are_right(options, cpu_path):
    if cpu_path == "tiles" and options.keys() != {"chunk"}:
        pytest.skip("the tiles path is never chosen for a cap or sinks")
    for seed, heads in enumerate(HEADS):
        check(random_forest(seed, longest=120, share=seed > 0), heads, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("prefix", [20, 700])
def test_layers_of_one_row_may_differ_in_heads_and_options(prefix, dtype, tolerance):
    forest = fan(prefix, 2, 60)
    attend = attention_of(forest)
    for heads, options in zip(HEADS, [{}, *OPTIONS], strict=True):
        check(forest, heads, dtype, tolerance, attend=attend, **options)


def test_sinks_get_their_gradient_when_nothing_else_needs_one():
    for forest in fan(20, 2, 20), fan(700, 2, 20):
        q, k, v, gradient = (x.detach() for x in inputs(forest, 2, 1, 4, 4))
        sinks = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
        outputs = attention_of(forest)(q, k, v, sinks=sinks), each_branch_alone(forest, q, k, v, 0.5, None, sinks=sinks)
        torch.testing.assert_close(*(torch.autograd.grad(output, sinks, gradient) for output in outputs))


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}])
def test_recomputing_drops_what_forward_dropped(options, monkeypatch):
    monkeypatch.setattr(ForestAttention, "_choose", lambda *_: "streamed")
    forest = fan(100, 2, 100)
    q, k, v, gradient = inputs(forest, 2, 1, 4, 4)
    output = attention_of(forest)(q, k, v, dropout=0.5, **options)
    assert not torch.allclose(output, attention_of(forest)(q, k, v, dropout=0.5, **options))
    state = torch.get_rng_state()
    (dv,) = torch.autograd.grad(output, v, gradient)
    torch.testing.assert_close((dv * v).sum(), (gradient * output).sum())  # The output is linear in v.
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("prefix", "length", "window"), [(9, 530, None), (540, 520, None), (9, 530, 100)])
def test_long_branches_are_right(prefix, length, window, cpu_path):
    check(fan(prefix, 2, length), (2, 1, 4, 4, window))


@pytest.mark.parametrize("window", [None, 1, 70])
def test_short_branches_that_share_a_tile_are_right(window, cpu_path):
    check(fan(300, 32, 9), (4, 2, 4, 4, window))


@pytest.mark.parametrize(
    ("lengths", "dtype", "pairs"),
    [
        ([200] * 3, torch.float32, 3 * 100 * (100 + 200)),
        ([200] * 3, torch.bfloat16, 3 * 100 * (100 + 200)),
        ([1280], torch.bfloat16, 128 * (128 + 256)),
        ([700], torch.float32, 0),
        ([1300] + [20] * 100, torch.float32, 0),
    ],
)
def test_only_the_first_256_tokens_of_an_example_keep_their_probabilities(lengths, dtype, pairs):
    forest, sizes = forest_of([[index] * length for index, length in enumerate(lengths)]), []
    q, k, v, _ = inputs(forest, 2, 1, 4, 4, dtype)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        attention_of(forest)(q, k, v)
    assert 2 * pairs <= sum(sizes) <= 2 * pairs + 10 * q.numel()


def test_bfloat16_is_right_to_a_few_roundings(cpu_path):
    check(fan(20, 3, 150), (4, 2, 16, 16, None), torch.bfloat16, tolerance=1e-2)


def test_backward_can_run_twice(cpu_path):
    forest = fan(20, 3, 150)
    q, k, v, gradient = inputs(forest, 4, 2, 8, 8)
    output = attention_of(forest)(q, k, v)
    first, second = (torch.autograd.grad(output, (q, k, v), gradient, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (9, None), (None, 23), (9, 23)])
@pytest.mark.parametrize("share", [True, False])
def test_flash_attention_gets_the_keys_that_each_query_sees(window, chunk, share, monkeypatch):
    monkeypatch.setattr("libs.kernels.attention.varlen.varlen_attention", plain_varlen)
    monkeypatch.setattr(ForestAttention, "_choose", lambda *_: "varlen")
    forest = random_forest(0, count=5, longest=20, share=share)
    assert (copied_keys(Visibility.of(forest.segments, window, chunk)) > 0) == share
    check(forest, (4, 2, 24, 16, window), torch.float32, 1e-5, chunk=chunk)


@pytest.mark.slow
def test_flash_attention_with_copied_keys_passes_its_self_check(monkeypatch):
    monkeypatch.setattr("libs.kernels.attention.varlen.varlen_attention", plain_varlen)
    monkeypatch.setattr("libs.kernels.attention.forest.flash_takes", lambda q, v: True)
    forest = fan(5, 3, 10)
    attend = attention_of(forest, kernels=Kernels("triton"))
    attend._fused = True  # As on a GPU.
    check(forest, (2, 1, 16, 16, None), torch.float32, 1e-5, attend=attend)
    assert [path for path, _ in attend._plans] == ["varlen"]


def plain_varlen(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window, scale):
    """Flash attention's rule: a sequence's queries are its last tokens."""
    queries, keys = cu_seq_q.diff(), cu_seq_k.diff()
    assert (max_q, max_k) == (queries.max(), keys.max())
    is_query = torch.cat([torch.arange(all_) >= all_ - own for own, all_ in zip(queries, keys, strict=True)])
    padded = q.new_zeros(len(k), *q.shape[1:]).index_put((is_query,), q)
    sequences = forest_of([[0] * length for length in keys.tolist()], share=False)
    return each_branch_alone(sequences, padded, k, v, scale, window)[is_query].to(q.dtype)


def test_positions_follow_from_the_segments():
    for seed in range(20):
        forest = random_forest(seed)
        assert positions_of(forest.segments).tolist() == forest.position_ids.tolist()


def test_short_branches_under_a_long_prefix_take_few_calls():
    forest = fan(300, 32, 20)
    assert len(list(cut(Visibility.of(forest.segments)))) <= 8


def test_padding_row_attends_to_itself(cpu_path):
    q, k, v, _ = inputs(Forest.padding(), 2, 2, 8, 8)
    torch.testing.assert_close(attention_of(Forest.padding())(q, k, v), v)


def test_default_scale_is_that_of_the_query_size():
    forest = random_forest(0)
    q, k, v, _ = inputs(forest, 2, 2, 8, 16)
    torch.testing.assert_close(attention_of(forest)(q, k, v), each_branch_alone(forest, q, k, v, 8**-0.5, None))


def test_dropout_is_random_and_keeps_the_mean():
    forest = fan(20, 8, 10)
    q, k, v, _ = inputs(forest, 8, 4, 8, 8)
    torch.manual_seed(0)
    output = attention_of(forest)(q, k, torch.ones_like(v), dropout=0.5)
    assert output.std() > 0.1
    assert abs(output.mean() - 1) < 0.05


@pytest.mark.parametrize(("window", "chunk"), [(None, None), (150, None), (400, None), (None, 300), (200, 256)])
def test_flex_blocks_give_the_same_mask_as_the_rule(window, chunk):
    from libs.kernels.attention.flex import FlexPlan

    for forest in [fan(300, 3, 290), random_forest(1, count=6, longest=300)]:
        plan = FlexPlan(Visibility.of(forest.segments, window, chunk), CPU)
        query, key = torch.arange(len(forest))[:, None], torch.arange(len(forest))
        rule = (key <= query) & (query < forest.subtree_end)
        rule &= forest.position_ids[query] - forest.position_ids < (window or len(forest))
        chunks = forest.position_ids // (chunk or len(forest))
        rule &= chunks[query] == chunks
        listed = []
        for name in "kv", "full_kv", "q", "full_q":
            counts, indices = plan.lists[f"{name}_num_blocks"], plan.lists[f"{name}_indices"]
            used = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
            listed.append(torch.zeros_like(used).scatter(1, indices[0, 0].long(), used))
        partial, full, partial_by_key, full_by_key = listed
        assert torch.equal(partial.T, partial_by_key) and torch.equal(full.T, full_by_key)
        assert not (partial & full).any()
        assert torch.equal(full[query // 128, key // 128] | partial[query // 128, key // 128] & rule, rule)


@pytest.mark.parametrize(("choice", "error"), [("auto", 0), ("auto", 0.1), ("triton", 0.1)])
def test_fused_path_is_used_only_if_it_passes_its_self_check(choice, error, monkeypatch, caplog):
    lengths = []

    def stand_in(visibility, device):
        def attend(q, k, v, scale):
            lengths.append(len(q))
            return Tiles(visibility, device)(q, k, v, scale=scale) * (1 + error)

        return attend

    monkeypatch.setattr("libs.kernels.attention.flex.FlexPlan", stand_in)
    forest, kernels = fan(100, 2, 100), Kernels(choice)
    attend = attention_of(forest, kernels=kernels)
    attend._fused = kernels.uses_triton = True  # As on a GPU.
    q, k, v, _ = inputs(forest, 2, 1, 16, 16)
    if choice == "triton":
        with pytest.raises(UserError, match="flex_attention"):
            attend(q, k, v)
        return
    torch.testing.assert_close(attend(q, k, v, window=50), each_branch_alone(forest, q, k, v, 0.25, 50))
    assert (len(forest) in lengths, "failed its check" in caplog.text) == (not error, bool(error))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reach", "options"), [((None, None), {}), ((150, 200), {"softcap": 0.7, "sinks": torch.arange(4.0)})]
)
def test_compiled_flex_forward_is_right_on_the_cpu_and_traces_once_for_all_lengths(reach, options, monkeypatch):
    from libs.kernels.attention import flex as attention_flex

    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(attention_flex.attend, fullgraph=True, backend=backend)
    monkeypatch.setattr(attention_flex, "_compiled", lambda: compiled)
    for forest in [fan(300, 3, 90), fan(128, 2, 128), random_forest(1, count=6, longest=300)]:
        q, k, v, _ = (x.detach() for x in inputs(forest, 4, 2, 32, 16, torch.float32))
        plan = attention_flex.FlexPlan(Visibility.of(forest.segments, *reach), CPU)
        expected = each_branch_alone(forest, q, k, v, 0.11, *reach, **options).float()
        torch.testing.assert_close(plan(q, k, v, scale=0.11, **options), expected)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_has_the_right_gradients_and_passes_its_self_check(monkeypatch):
    from libs.kernels.attention import flex

    # torch has no compiled backward for a CPU, and so refuses the uncompiled one too.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_compiled", lambda: flex.attend)
    forest, kernels = fan(100, 2, 100), Kernels("triton")
    attend = attention_of(forest, kernels=kernels)
    attend._fused = True  # As on a GPU.
    check(forest, (4, 2, 16, 16, 70), torch.float32, 1e-5, attend=attend, chunk=150, softcap=0.7, sinks=True)
    assert [path for path, _ in attend._plans] == ["flex"]


@pytest.mark.slow
def test_compiled_block_does_not_recompile_for_each_row():
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend, dynamic=True)
    def block(attend, q, k, v):
        return attend(q * 2, k, v, scale=0.1) + 1

    counts = []
    for seed in range(5):
        forest = random_forest(seed)
        q, k, v, _ = inputs(forest, 4, 2, 8, 8)
        expected = each_branch_alone(forest, q, k, v, 0.2, None) + 1
        torch.testing.assert_close(block(attention_of(forest), q, k, v), expected)
        counts.append(len(graphs))
    assert counts[-1] == counts[0]


GPU_HEADS = [(8, 2, 64, 64, None), (8, 2, 128, 128, 200), (4, 4, 192, 128, None), (8, 4, 256, 256, None)]
BF16_ERROR = 1e-2  # bf16 keeps 8 bits, so rounding the inputs of the second matmul alone gives about 3e-3.


@pytest.mark.gpu
@pytest.mark.parametrize("heads", GPU_HEADS)
@pytest.mark.parametrize("share", [True, False])
def test_gpu_output_and_gradients_are_those_of_each_branch_alone(heads, share):
    for seed, longest in enumerate([600, 300, 12]):
        check(random_forest(seed, longest=longest, share=share).to("cuda"), heads, torch.bfloat16, BF16_ERROR)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", GPU_HEADS)
@pytest.mark.parametrize(("prefix", "path"), [(30, "varlen"), (900, "flex")])
def test_gpu_paths_for_shared_prefixes_pass_their_self_checks(heads, prefix, path):
    forest = fan(prefix, 12, 150).to("cuda")
    attend = attention_of(forest, kernels=Kernels("triton", "cuda"))
    check(forest, heads, torch.bfloat16, BF16_ERROR, attend=attend)
    assert heads[-1] or [chosen for chosen, _ in attend._plans] == [path]


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids="+".join)
@pytest.mark.parametrize("choice", ["triton", "torch"])
def test_gpu_chunks_caps_and_sinks_are_right(choice, options):
    for share in True, False:
        forest = random_forest(0, longest=600, share=share).to("cuda")
        check(forest, GPU_HEADS[0], torch.bfloat16, BF16_ERROR, Kernels(choice, "cuda"), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["triton", "torch"])
def test_gpu_is_exact_in_fp32(choice):
    check(fan(300, 5, 290).to("cuda"), (4, 2, 32, 32, None), torch.float32, 1e-5, kernels=Kernels(choice, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("prefix", "share"), [(5000, True), (20, True), (20, False)], ids=["flex", "forked", "varlen"])
def test_gpu_neither_recompiles_nor_waits_for_new_row_lengths(prefix, share):
    def prepare(length):
        forest = forest_of([[0] * prefix + [index] * length for index in (1, 2, 3)], share).to("cuda")
        return forest, *inputs(forest, 8, 2, 64, 64, torch.bfloat16)

    def run(forest, q, k, v, gradient):
        attention_of(forest)(q, k, v).backward(gradient)
        return q.grad

    run(*prepare(130))
    rows = [prepare(length) for length in (50, 104, 333, 1500)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            gradients = [run(*row) for row in rows]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in gradients)
