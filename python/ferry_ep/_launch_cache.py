"""Starts calls whose arguments have the form of an earlier call's, as they do in every layer of a model.

Checking and describing the arguments takes the host longer than a small call takes the GPU. So that is done
once for each form, and later calls bring only new addresses.
"""

from typing import Any, Final

import torch

from . import _native

_MAX_FORMS: Final = 4096


class LaunchCache(_native.LaunchCache):
    """`start(settings, tensors, route)` starts a call if its form is known, and otherwise returns None.

    `settings` are all the values besides `tensors` that the caller's checks depend on. `tensors` are the
    arguments that become the call's first tensor fields, in their order. The call has no other tensors.
    `route` is that of a combine or of a repeated dispatch, and else None. The cache holds no tensor and no
    route.
    """

    __slots__ = ()

    def add(
        self, settings: tuple[Any, ...], tensors: tuple[Any, ...], call: Any, pending: _native.PendingCall
    ) -> None:
        """Notes that these arguments passed the checks and became `call`, unless the checks copied one."""
        fields, rest = call[1 : 1 + len(tensors)], call[1 + len(tensors) :]
        if any(given is not field for given, field in zip(tensors, fields, strict=True)) or any(
            isinstance(field, torch.Tensor) for field in rest
        ):
            return
        # Dynamo's guard compares, in one call, each tensor's class, shape, strides, type, device, need of a
        # gradient and dispatch keys. Those keys tell a view that torch negates lazily.
        given = [each for each in tensors if each is not None]
        guard = torch._C._dynamo.guards.TensorGuards(
            *given, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        if not guard.check(*given):  # It refuses one tensor in two places.
            return
        if self.size() >= _MAX_FORMS:
            self.clear()
        pending.launch.allocate_like(pending)
        new_route = call.route if call.route._plan is None else None
        model = call._make((new_route, *[None] * len(tensors), *rest))
        self.insert(settings, tensors, guard.check, pending.launch, model)
