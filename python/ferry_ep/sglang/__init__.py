"""Ferry's part in SGLang. `ferry_ep_plugins` calls `install` or `install_for_drop_in` in each process."""

from ._engine import install, install_for_drop_in

__all__ = ["install", "install_for_drop_in"]
