"""The entry points that vLLM and SGLang call in each of their processes.

They are outside `ferry_ep`, which imports torch, so that an engine that does not use Ferry pays nothing.
"""

import os

_WORDS = {"": False, "0": False, "false": False, "off": False, "1": True, "true": True, "on": True}


def _is_on(name: str) -> bool:
    text = os.environ.get(name, "")
    if (word := text.strip().lower()) not in _WORDS:
        raise ValueError(f"{name} is {text!r}; use on or off")
    return _WORDS[word]


def vllm() -> None:
    if _is_on("FERRY_VLLM"):
        from ferry_ep.vllm._engine import install

        install()


def sglang() -> None:
    try:
        if _is_on("FERRY_SGLANG"):
            from ferry_ep.sglang import install

            install()
    except Exception as error:  # SGLang would log it, and serve without Ferry.
        raise SystemExit(f"Ferry cannot start in SGLang: {error}") from error


# These two are entry points of the drop-in's distribution, so they run only where that is installed.


def vllm_on_drop_in() -> None:
    if not _is_on("FERRY_VLLM"):
        from ferry_ep.vllm._drop_in import install

        install()


def sglang_on_drop_in() -> None:
    if not _is_on("FERRY_SGLANG"):
        from ferry_ep.sglang import install_for_drop_in

        install_for_drop_in()
