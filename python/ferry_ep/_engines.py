"""What the back ends for vLLM and SGLang have in common."""

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator
from typing import Final, NamedTuple

import torch

from . import _native
from ._errors import Error

PREFILL_TOKENS: Final = 4096  # The window suits such a batch. A larger one takes more rounds.


def default_timeout() -> float:
    """FERRY_TIMEOUT, or 180 s. Both engines give up on a worker after 300 s, without naming a rank."""
    return _native.default_timeout(180)


class OtherStages:
    """Whether a stage of a pipeline has heard that the all-to-all of another has failed."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # They are written in either mode.
            self.flag = torch.zeros((), dtype=torch.bool, device=device)
            self._on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=self.flag.is_cuda)

    @property
    def failed(self) -> bool:
        """As of the last step that has ended. It does not wait."""
        return bool(self._on_host)

    def note(self, failed: torch.Tensor) -> None:
        """In stream order."""
        self.flag |= failed
        self._on_host.copy_(self.flag, non_blocking=True)

    def clear(self) -> None:
        self.flag.zero_()
        self._on_host.copy_(self.flag)


class Engine(NamedTuple):
    """A back end relies on the engine's internals, which any release may change."""

    name: str
    tested_version: str

    @property
    def installed_version(self) -> str:
        return importlib.metadata.version(self.name)

    def warn_if_untested(self, logger: logging.Logger) -> None:
        if self.installed_version != self.tested_version:
            logger.warning("Ferry's back end was tested with %s %s alone.", *self)

    @contextlib.contextmanager
    def tolerated(self, logger: logging.Logger) -> Iterator[None]:
        """For the hooks of the drop-in, which serves any version of the engine."""
        try:
            yield
        except (ImportError, AttributeError, Error) as error:
            logger.warning(
                "Ferry's deep_ep cannot check the results of %s %s, so a step in which a rank fails can give "
                "wrong tokens before the error. It can with version %s. (%s)",
                self.name,
                self.installed_version,
                self.tested_version,
                error.__cause__ or error,
            )

    def moved(self, what: object) -> Error:
        variable = f"FERRY_{self.name.upper()}"
        return Error(
            f"{variable} is on, but {self.name} {self.installed_version} differs from what Ferry's back end "
            f"needs: {what}. Install {self.name.lower()}=={self.tested_version}, or unset {variable} and use "
            "a DeepEP back end on Ferry's deep_ep"
        )

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Explains a module or an attribute that the engine no longer has."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            raise self.moved(error) from error
