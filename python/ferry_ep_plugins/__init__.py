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
        from ferry_ep.vllm import install

        install()


def sglang() -> None:
    try:
        if _is_on("FERRY_SGLANG"):
            from ferry_ep.sglang import install

            install()
    except Exception as error:  # SGLang would log it, and serve without Ferry.
        raise SystemExit(f"Ferry cannot start in SGLang: {error}") from error
