"""Ferry's part in vLLM. `ferry_ep_plugins` calls `install` of `_engine` or `_drop_in` in each process."""
