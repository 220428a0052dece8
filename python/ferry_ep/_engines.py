"""What the back ends for vLLM and SGLang have in common."""

import contextlib
import importlib.metadata
import logging
from collections.abc import Iterator
from typing import Final, NamedTuple

from . import _native
from ._errors import Error

PREFILL_TOKENS: Final = 4096  # The window suits such a batch. A larger one takes more rounds.


def default_timeout() -> float:
    """FERRY_TIMEOUT, or 180 s. Both engines give up on a worker after 300 s, without naming a rank."""
    return _native.default_timeout(180)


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
