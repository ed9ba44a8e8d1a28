"""Builds the kernels that a call would launch for a GPU that need not be there, and reads the machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, "gfx942": 64 * 1024}


@dataclass
class Build:
    name: str
    ptx: str  # or AMD's assembly
    registers: int
    stack_bytes: int  # spilled registers go to the stack
    shared_bytes: int

    @property
    def has_16_byte_loads(self):
        return bool(re.search(r"_load_dwordx4|ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\S* .*, (16|0x10)\b", self.ptx))

    @property
    def two_byte_accesses(self):
        return len(re.findall(r"(ld|st)\.global(\.L\d::\w+)*\.b16", self.ptx))

    @property
    def has_2_byte_accesses(self):
        return self.two_byte_accesses > 0

    @property
    def uses_tensor_cores(self):
        return "wgmma" in self.ptx or "mma.sync" in self.ptx or "v_mfma" in self.ptx


def meta(*shape, dtype=torch.bfloat16):
    """A tensor of a real size that takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def build(capability, function, *args):
    """The kernels that function(*args) and its backward launch on meta tensors, built for sm<capability> or gfx942."""
    builds, rocm = {}, capability == "gfx942"

    def compile_instead(kernel, grid, args, options):
        target = GPUTarget("hip", capability, 64) if rocm else GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bind(*args, **options))
        compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, parsed.__dict__)
        if compiled.hash not in builds:
            builds[compiled.hash] = _inspect_rocm(compiled) if rocm else _inspect(compiled)
            assert compiled.metadata.num_warps * target.warp_size <= 1024, compiled.name
            assert compiled.metadata.shared <= SHARED_MEMORY[capability], compiled.name

    with (
        mock.patch("torch.version.hip", "7.0" if rocm else None),
        mock.patch("libs.kernels.launch.LEAST_SHARED_MEMORY", SHARED_MEMORY[capability]),
    ):
        intercept(compile_instead, function, *args)
    return list(builds.values())


def intercept(on_launch, function, *args):
    """Runs function(*args) and its backward, with `on_launch(kernel, grid, args, options)` in place of each launch."""
    with mock.patch("libs.kernels.launch._interpret", on_launch):
        outputs = function(*args)
        outputs = [out for out in ([outputs] if torch.is_tensor(outputs) else outputs) if out.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def _inspect(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Build(compiled.name, compiled.asm["ptx"], registers, stack, compiled.metadata.shared)


def _inspect_rocm(compiled):
    code = compiled.asm["amdgcn"]
    registers, stack = (
        int(re.search(rf"\.{name}:\s+(\d+)", code)[1]) for name in ("vgpr_count", "private_segment_fixed_size")
    )
    return Build(compiled.name, code, registers, stack, compiled.metadata.shared)
