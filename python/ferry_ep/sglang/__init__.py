"""Ferry as SGLang's all-to-all back end. `ferry_ep_plugins` calls `install` in each of SGLang's processes."""

from ._engine import install

__all__ = ["install"]
