"""The expert MLP's Triton path: tile sizes, and the launches of a forward and a backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from libs.kernels.expert_mlp.kernel import down_backward_kernel, linear_kernel, up_kernel, weight_gradient_kernel
from libs.kernels.expert_mlp.layer import Layer, empty_stacks
from libs.kernels.launch import launch, power_of_two


class Tile(NamedTuple):
    """The size of the matmul tile that one Triton program computes, and its launch options."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    maxnreg: int | None = None


class Tiles(NamedTuple):
    up: Tile
    down: Tile
    down_backward: Tile
    up_backward: Tile
    weight_gradient: Tile


# The fastest settings in a sweep at DeepSeek-V2-Lite's sizes. Limiting down_backward's registers lets two programs
# share a multiprocessor, so that one program's elementwise work overlaps with the other's matmul.
HOPPER_TILES = Tiles(
    up=Tile(128, 256, 64, 8, 4),
    down=Tile(128, 256, 64, 8, 4),
    down_backward=Tile(128, 128, 64, 8, 3, 128),
    up_backward=Tile(128, 256, 64, 8, 4),
    weight_gradient=Tile(128, 128, 32, 4, 5),
)
# These fit the 99 KiB of shared memory that the smallest cards since Ampere give a program.
PORTABLE_TILES = Tiles(*[Tile(128, 128, 64, 8, 3)] * 5)._replace(down_backward=Tile(128, 64, 64, 8, 3))
FLOAT32_TILES = Tiles(*[Tile(64, 64, 32, 8, 2)] * 5)
# One compiled kernel serves up to this many experts. So the self-check, with two, tests the kernel that a model uses.
_MOST_EXPERTS = 256


def tiles_for(hidden: Tensor) -> Tiles:
    if hidden.dtype == torch.float32:
        return FLOAT32_TILES
    hopper = hidden.is_cuda and not torch.version.hip and torch.cuda.get_device_capability(hidden.device)[0] == 9
    return HOPPER_TILES if hopper else PORTABLE_TILES


class Groups(NamedTuple):
    """The rows sorted by expert, with methods that launch a kernel over them."""

    order: Tensor
    offsets: Tensor
    frozen: int
    first_expert: int = 0
    """Rows of earlier experts are skipped."""

    def run(self, kernel: Any, tile: Tile, columns: int, *tensors: Tensor, **constants: int | bool) -> None:
        experts = len(self.offsets) - 1
        # Size the grid for the worst routing, in which every expert ends with a partly filled tile.
        row_tiles = len(self.order) // tile.BLOCK_M + experts - self.first_expert
        launch(
            kernel, (row_tiles * -(-columns // tile.BLOCK_N),),
            *tensors, self.order, self.offsets, self.first_expert, self.frozen, experts,
            BLOCK_E=max(_MOST_EXPERTS, power_of_two(experts)), WIDEN=self.order.is_cpu, **tile._asdict(), **constants,
        )  # fmt: skip

    def linear(
        self, tile: Tile, x: Tensor, weights: list[Tensor], top_k: int, transpose: bool, gather: bool = False
    ) -> Tensor:
        """Each sorted row of `x` times its expert's matrix, summed over a token's experts: [tokens, width].

        With `gather`, `x` holds tokens and the result holds sorted rows: [rows, width].
        """
        width = weights[0].shape[1 if transpose else 2]
        out = x.new_empty(len(self.order), width)
        self.run(
            linear_kernel, tile, width, x, out, *weights,
            WIDTH=width, K=x.shape[1], TRANSPOSE=transpose, GATHER_TOP_K=top_k if gather else 0,
        )  # fmt: skip
        return out if gather or top_k == 1 else out.view(-1, top_k, width).sum(1, dtype=out.dtype)

    def weight_gradient(self, tile: Tile, left: Tensor, right: Tensor, top_k: int, gather_left: bool) -> Tensor:
        trained, m, n = len(self.offsets) - 1 - self.frozen, left.shape[1], right.shape[1]
        out = left.new_empty(trained, m, n, dtype=torch.float32)
        launch(
            weight_gradient_kernel, (-(-m // tile.BLOCK_M) * -(-n // tile.BLOCK_N), trained),
            left, right, out, self.order, self.offsets, self.frozen,
            M=m, N=n, TOP_K=top_k, GATHER_LEFT=gather_left, WIDEN=left.is_cpu, **tile._asdict(),
        )  # fmt: skip
        return out


def forward(layer: Layer, keep: bool) -> list[Tensor]:
    order, offsets, hidden, routing, gate_up, down, trained = layer
    tiles, (frozen, width, inner), top_k = tiles_for(hidden), down.shape, routing.shape[1]
    trained_gate_up, trained_down = empty_stacks(down, len(trained) // 3)
    if trained:
        halves = trained_gate_up.view(-1, inner, width).unbind()
        slots = [*halves[0::2], *halves[1::2], *trained_down.unbind()]
        torch._foreach_copy_(slots, trained[0::3] + trained[1::3] + trained[2::3])
    groups = Groups(order, offsets, frozen)
    projected = hidden.new_empty(routing.numel() if keep else 0, 2 * inner)
    activation = hidden.new_empty(routing.numel(), inner)
    groups.run(
        up_kernel, tiles.up, 2 * inner, hidden, routing, projected, activation, gate_up.contiguous(), trained_gate_up,
        WIDTH=width, INNER=inner, TOP_K=top_k, KEEP=keep,
    )  # fmt: skip
    out = groups.linear(tiles.down, activation, [down.contiguous(), trained_down], top_k, transpose=True)
    return [out, projected, trained_gate_up, trained_down]


def backward(layer: Layer, grad: Tensor, projected: Tensor, inputs: bool, frozen: int) -> list[Tensor]:
    """Here `layer.trained` has the two stacks that `forward` returned."""
    order, offsets, hidden, routing, gate_up, down, trained = layer
    tiles, (stacked, width, inner), top_k = tiles_for(hidden), down.shape, routing.shape[1]
    gate_up, down = gate_up.contiguous(), down.contiguous()
    trained_gate_up, trained_down = trained if frozen == stacked else [gate_up, down]
    groups = Groups(order, offsets, frozen)
    grad_gate_up = torch.empty_like(projected)
    activation = hidden.new_empty(routing.numel(), inner)
    partial = routing.new_empty(*routing.shape, -(-inner // tiles.down_backward.BLOCK_N), dtype=torch.float32)
    groups._replace(first_expert=0 if inputs else frozen).run(
        down_backward_kernel, tiles.down_backward, inner,
        grad, routing, projected, grad_gate_up, partial, activation, down, trained_down,
        WIDTH=width, INNER=inner, TOP_K=top_k,
    )  # fmt: skip
    if inputs:
        grad_hidden = groups.linear(tiles.up_backward, grad_gate_up, [gate_up, trained_gate_up], top_k, transpose=False)
        grad_routing = partial.sum(2).to(routing.dtype)
    else:
        grad_hidden, grad_routing = hidden.new_empty(0), routing.new_empty(0)
    return [
        grad_hidden,
        grad_routing,
        groups.weight_gradient(tiles.weight_gradient, grad_gate_up, hidden, top_k, gather_left=False),
        groups.weight_gradient(tiles.weight_gradient, grad, activation, top_k, gather_left=True),
    ]
