"""FlexAttention's kernels, as torch.compile writes them for a card that need not be there."""

import importlib.util
import re
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from libs.kernels.attention import flex, visibility
from tests.libs.kernels.ahead_of_time import SHARED_MEMORY

ROW = np.array([(0, 150, 540), (150, 410, 410), (410, 540, 540), (540, 601, 601)])


class Generated(BaseException):
    """Ends a call once its code is written, because nothing could run it."""


def generated_code(capability, size, value_size, dtype, softcap):
    """Inductor's modules for forward and backward. Call it on the simulated GPU, whose process needs no driver."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime.hints import DeviceProperties
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.utils._python_dispatch import _disable_current_modes

    from tests.simulated_gpu.runtime import PROPERTIES

    modules, fake = [], FakeTensorMode(allow_non_fake_inputs=True)

    def keep_code(graph):
        modules.append(graph.codegen()[0].value)
        if len(modules) == 2:
            raise Generated
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        return SimpleNamespace(call=None, __file__="", key="")

    def empty(shape, dtype):
        with fake:
            return torch.empty(shape, dtype=dtype, device="cuda:0", requires_grad=dtype.is_floating_point)

    card = {"major": capability // 10, "minor": capability % 10, "warp_size": 32, "gcnArchName": ""}
    card |= {"shared_memory_per_block_optin": SHARED_MEMORY[capability]}
    answers = {"get_device_properties": PROPERTIES, "get_compute_capability": capability, "is_available": True}
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    passes = dict.fromkeys(["use_joint_graph_passes", "use_pre_grad_passes", "pattern_matcher"], False)
    patches = [
        _disable_current_modes(),
        mock.patch.dict(vars(PROPERTIES), card),
        *(mock.patch.object(CudaInterface, name, return_value=answer) for name, answer in answers.items()),
        mock.patch.object(CudaInterface.Worker, "get_device_properties", return_value=PROPERTIES),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        mock.patch.object(GraphLowering, "compile_to_module", keep_code),
        *(mock.patch.object(each, "send", lambda x, _: empty(x.shape, torch.int32)) for each in (flex, visibility)),
        mock.patch.object(flex, "_compiled", lambda: torch.compile(flex.attend, fullgraph=True)),
        inductor.patch(force_disable_caches=True, compile_threads=1, **passes),
        functorch.patch(force_non_lazy_backward_lowering=True),
        suppress(Generated),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        torch.compiler.reset()
        DeviceProperties.create.cache_clear()
        q, k, v = (empty((601, *shape), dtype) for shape in ((8, size), (4, size), (4, value_size)))
        flex.FlexPlan(visibility.Visibility.of(ROW), q.device)(q, k, v, scale=0.1, softcap=softcap)
    return modules


def shared_bytes(module, capability, file):
    [(name, source)] = re.findall(r"async_compile\.triton\('(\w+_tem_\w+)', '''(.*?)''', device_str", module, re.DOTALL)
    file.write_text(source.replace("\\\\", "\\").replace("\\'", "'"))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    with (
        mock.patch("torch._inductor.runtime.triton_heuristics.template", lambda **meta: lambda kernel: (kernel, meta)),
        mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"),
    ):
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
    kernel, meta = getattr(loaded, name)
    described = meta["triton_meta"]
    source = ASTSource(kernel, described["signature"], described["constants"], described["configs"][0])
    options = {name: meta[name] for name in ("num_warps", "num_stages")}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared
