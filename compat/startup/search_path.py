"""Makes `import deep_ep` find Ferry's package, even where DeepEP is installed too.

This file is installed as `ferry_deep_ep/__init__.py`, and Python runs it at every start. Where Python reads
no .pth files, as after `pip install --target`, import `ferry_deep_ep` before `deep_ep`.
"""

import os
import sys


def _precede_installed_packages() -> None:
    """The script's folder and PYTHONPATH keep their precedence."""
    folder = os.path.dirname(os.path.abspath(__file__))
    for index, entry in enumerate(sys.path):
        path = os.path.abspath(entry)
        if path == os.path.dirname(folder) or os.path.basename(path) in ("site-packages", "dist-packages"):
            sys.path.insert(index, folder)
            return
    sys.path.append(folder)


_precede_installed_packages()
