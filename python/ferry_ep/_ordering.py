"""Keeps the compiler from dropping, merging, repeating or reordering ops, as they are collectives.

Torch has no public way to say so. This file holds all of Ferry's use of its private ones.
"""

import functools
from typing import Any

import torch
from torch._higher_order_ops import effects


def declare_ordered(op: Any) -> None:
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


@functools.cache
def patch_inductor(op: Any) -> None:
    """Inductor 2.11 files the order of effects under buffers' names, seeks it under operations', and so
    loses it. This files it again. Importing Inductor takes seconds, so it waits until `op` is traced.
    """
    if not (2, 10) <= tuple(map(int, torch.__version__.split(".")[:2])) < (2, 16):
        return
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    fallback = lowering.fallback_handler(op)

    def lower(*arguments: Any) -> Any:
        graph, first = V.graph, len(V.graph.operations)
        result = fallback(*arguments)
        if (previous := graph.effectful_ops.get(effects._EffectType.ORDERED)) is not None:
            for operation in graph.operations[first:]:
                graph.additional_buffer_deps[operation.get_operation_name()].add(previous.get_name())
        return result

    lowering.lowerings[op] = lower
