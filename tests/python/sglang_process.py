"""Makes a rank's process one of SGLang's, without its scheduler, its process groups or its compiled packages.

Importing this imports SGLang, which changes the process for good. So only ranks of their own do.
"""

import contextlib
import importlib.machinery
import os
import pkgutil
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

# Before the placeholders, which transformers would take for real packages.
import transformers.modeling_utils
import transformers.processing_utils  # noqa: F401

import sglang_kernels

# SGLang imports these on the way to its MoE layer, which does not use them.
UNUSED = "aiohttp blake3 compressed_tensors dill einops gguf jsonschema openai partial_json_parser pybase64 "
UNUSED += "referencing requests sentencepiece torchvision tvm_ffi urllib3 xgrammar zmq"


class Placeholder(type):
    """Any name in an unused package is a class, since SGLang derives from some and annotates with others."""

    def __getattr__(cls, name):
        return placeholder(name)

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}


def placeholder(name):
    if name.startswith("_"):
        raise AttributeError(name)
    # SGLang sets an option of a ZeroMQ context as it is imported.
    return Placeholder(name, (), {"__init_subclass__": lambda cls, **_: None, "set": lambda *_: None})


class PlaceholderImporter:
    def find_spec(self, name, *_):
        unused = name.partition(".")[0] in UNUSED.split()
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = placeholder


sys.meta_path.insert(0, PlaceholderImporter())
sys.modules["vllm"] = None  # SGLang would look for kernels in it.
# With a GPU in sight, SGLang would import its compiled kernels.
with mock.patch.object(torch.cuda, "is_available", return_value=False):
    import sglang.srt.models.qwen3_moe  # noqa: F401
    from sglang.srt import plugins, runtime_context
    from sglang.srt.layers import deep_gemm_wrapper, dp_attention
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.plugins import hook_registry


@contextlib.contextmanager
def plugins_loaded(**environment):
    """Loads the installed plugins as SGLang does, and takes their hooks out again afterwards."""
    registry, originals = hook_registry.HookRegistry, []
    apply = registry._apply_target

    def note_and_apply(target, hooks):
        path, name = target.rsplit(".", 1)
        owner = pkgutil.resolve_name(path)
        originals.append((owner, name, vars(owner)[name]))
        apply(target, hooks)

    try:
        with (
            mock.patch.dict(os.environ, environment, SGLANG_PLUGINS="ferry,ferry_deep_ep"),
            mock.patch.object(registry, "_apply_target", note_and_apply),
            mock.patch.object(plugins, "_plugins_loaded", False),
        ):
            plugins.load_plugins()
        yield
    finally:
        registry.reset()
        modules = [module for path, module in sys.modules.items() if path.startswith("sglang.")]
        for owner, name, original in originals:
            hooked = vars(owner)[name]
            for each in (owner, *modules):
                if vars(each).get(name) is hooked:
                    setattr(each, name, original)


@contextlib.contextmanager
def server(rank, back_end, blackwell=False, **flags):
    """`back_end` is "native" or "drop-in". `flags` are the server's, and each rank has its own batch."""
    flags = {"moe_a2a_backend": "deepep", "moe_runner_backend": "deep_gemm"} | flags
    flags = {"tp_size": rank.size, "ep_size": rank.size, "attn_dp_size": rank.size} | flags
    group = SimpleNamespace(device_group=dist.group.WORLD, cpu_group=None, world_size=rank.size)
    context = runtime_context.RuntimeContext(runtime_context.ParallelContext())
    deep_gemm = {"ENABLE_JIT_DEEPGEMM": True, "DEEPGEMM_BLACKWELL": blackwell}
    deep_gemm |= {"DEEPGEMM_SCALE_UE8M0": blackwell, "DEEPGEMM_NEED_TMA_ALIGNED_SCALES": not blackwell}
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(runtime_context.use_context(context))
        enter(context.override_server_args(device=rank.device.type, **flags))
        ranks = {"tp_rank": rank.index, "moe_ep_rank": rank.index, "moe_tp_rank": 0}
        enter(context.parallel.override(tp_group=group, **ranks))
        initialize_moe_config()
        enter(mock.patch.multiple(deep_gemm_wrapper, **deep_gemm))
        enter(plugins_loaded(FERRY_SGLANG="1" if back_end == "native" else "0"))
        enter(mock.patch.object(deepep.DeepEPConfig, "_instance", None, create=True))
        if back_end == "native":  # As if no DeepEP were installed.
            enter(mock.patch.multiple(deepep, use_deepep=False, Buffer=None, Config=None))
        if not rank.on_gpu:
            gpu = SimpleNamespace(multi_processor_count=132)
            streams = {name: getattr(torch.cpu, name) for name in ("Event", "current_stream", "stream")}
            enter(mock.patch.multiple(torch.cuda, get_device_properties=lambda device: gpu, **streams))
        enter(sglang_kernels.in_torch(rank))
        enter(torch.no_grad())
        yield


def begin_step(rank, tokens, prefill=False, shared=True):
    """What SGLang's model runner publishes of a batch. Without `shared`, a rank knows only its own."""
    known = list(tokens) if shared else [tokens[rank.index]]
    dp_attention.set_dp_buffer_len(sum(known), tokens[rank.index], False, known)
    dp_attention.set_is_extend_in_batch(prefill)
