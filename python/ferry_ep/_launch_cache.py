"""Starts calls whose arguments have the form of an earlier call's, as they do in every layer of a model.

Checking and describing the arguments takes the host longer than a small call takes the GPU. So that is done
once for each form, and later calls bring only new addresses.
"""

from collections.abc import Hashable
from typing import Any, Final

import torch

from ._launch import Launch, PendingCall
from ._results import Route, RouteShape

_MAX_FORMS: Final = 4096
# Any other value, such as a number in a tensor, could change and still be found.
_IMMUTABLE: Final = {type(None), bool, int, str, RouteShape}


class LaunchCache:
    """It holds no tensor and no route.

    `settings` are all the values besides `tensors` that the caller's checks depend on. `tensors` are the
    arguments that become the call's first tensor fields, in their order. The call has no other tensors.
    """

    def __init__(self) -> None:
        self._by_form: dict[Hashable, tuple[Launch, type, Route | None, tuple[Any, ...]]] = {}

    def start(
        self, settings: tuple[Any, ...], tensors: tuple[Any, ...], route: Route | None = None
    ) -> PendingCall | None:
        """Starts the call if its form is known. `route` is that of a combine, or of a repeated dispatch."""
        try:
            found = self._by_form.get(_form_of(settings, tensors))
        except (AttributeError, RuntimeError, TypeError):
            return None  # The checks will say what is wrong.
        if found is None:
            return None
        launch, kind, new_route, rest = found
        return launch.start(tuple.__new__(kind, (route or new_route, *tensors, *rest)))

    def add(
        self, settings: tuple[Any, ...], tensors: tuple[Any, ...], call: Any, pending: PendingCall
    ) -> None:
        """Notes that these arguments passed the checks and became `call`, unless the checks copied one."""
        fields, rest = call[1 : 1 + len(tensors)], call[1 + len(tensors) :]
        if (
            any(given is not field for given, field in zip(tensors, fields, strict=True))
            or any(isinstance(field, torch.Tensor) for field in rest)
            or not _IMMUTABLE.issuperset(map(type, settings))
        ):
            return
        if len(self._by_form) >= _MAX_FORMS:
            self._by_form.clear()
        pending.launch.allocate_like(pending)
        new_route = call.route if call.route._plan is None else None
        self._by_form[_form_of(settings, tensors)] = pending.launch, type(call), new_route, rest


def _form_of(settings: tuple[Any, ...], tensors: tuple[Any, ...]) -> Hashable:
    # The types tell 1 from True and from 1.0, which are equal but do not pass the same checks.
    form: list[Any] = [settings, *map(type, settings)]
    for each in tensors:
        if each is None:
            form.append(None)
        else:
            form += each.shape, each.stride(), each.dtype, each.device, each.requires_grad, each.is_neg()
    return tuple(form)
