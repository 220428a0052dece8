"""Installs the deep_ep package beside a stand-in for DeepEP, in a new environment and with no index."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

COMPAT = Path(__file__).parents[2] / "compat"
MODULES = ("deep_ep", "deep_ep_cpp", "hybrid_ep_cpp")
# As in DeepEP, `utils` is a package and the native modules lie beside `deep_ep`.
THEIR_FILES = ("deep_ep/__init__.py", "deep_ep/utils/__init__.py", "deep_ep_cpp.py", "hybrid_ep_cpp.py")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def fake_wheel(folder, name, version, files):
    """Each of its modules says which distribution it came from."""
    info = f"{name}-{version}.dist-info"
    texts = dict.fromkeys(files, f"OWNER = '{name} {version}'\n")
    texts[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    texts[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    texts[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*texts, f"{info}/RECORD"))
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in texts.items():
            wheel.writestr(member, text)
    return path


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv/bin/python"

    def pip(self, *arguments):
        options = ("--isolated", "--disable-pip-version-check", "--python", self.python)
        run(sys.executable, "-m", "pip", *options, *arguments, cwd=self.folder)

    def install(self, wheel):
        self.pip("install", "--no-index", "--no-deps", "--no-compile", "--force-reinstall", wheel)

    def prints(self, code, **variables):
        return run(self.python, "-c", code, cwd=self.folder, **variables).splitlines()

    def folders(self, **variables):
        """The names of those in which the modules are found."""
        code = f"import importlib.util as u\nfor name in {MODULES}: print(u.find_spec(name).origin)"
        paths = map(Path, self.prints(code, **variables))
        return {path.parents[path.name == "__init__.py"].name for path in paths}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    build = pytest.importorskip("hatchling.builders.wheel")
    return next(build.WheelBuilder(str(COMPAT)).build(directory=str(tmp_path_factory.mktemp("wheel"))))


def test_the_wheel_has_every_module_and_none_of_deep_eps_paths(ours):
    with zipfile.ZipFile(ours) as wheel:
        files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = [*COMPAT.glob("*.py"), *COMPAT.glob("deep_ep/**/*.py"), COMPAT / "deep_ep/py.typed"]
    modules = {f"ferry_deep_ep/{path.relative_to(COMPAT)}" for path in sources}
    assert files == {"ferry_deep_ep.pth", "ferry_deep_ep/__init__.py", *modules}


def test_ferry_is_imported_for_as_long_as_it_is_installed(ours, tmp_path):
    environment = Environment(tmp_path)
    environment.install(fake_wheel(tmp_path, "sgl_deep_ep", "1", THEIR_FILES))
    assert environment.folders() == {"site-packages"}
    environment.install(ours)
    assert environment.folders() == {"ferry_deep_ep"}
    environment.install(fake_wheel(tmp_path, "sgl_deep_ep", "2", THEIR_FILES))
    assert environment.folders() == {"ferry_deep_ep"}
    assert environment.folders(PYTHONPATH=str(COMPAT)) == {"compat"}

    # Torch and Ferry come from this test's own environment.
    code = f"import sys; sys.path += {sys.path}; import deep_ep.utils as u; print(u.EventOverlap, u.__file__)"
    assert "/ferry_deep_ep/deep_ep/" in environment.prints(code)[0]

    environment.pip("uninstall", "-y", "ferry-deep-ep")
    code = "import deep_ep.utils, deep_ep_cpp; print(deep_ep.OWNER, deep_ep.utils.OWNER, deep_ep_cpp.OWNER)"
    assert environment.prints(code) == [" ".join(["sgl_deep_ep 2"] * 3)]


def test_an_upgrade_mends_a_folder_that_both_distributions_wrote_to(ours, tmp_path):
    environment = Environment(tmp_path)
    environment.install(fake_wheel(tmp_path, "sgl_deep_ep", "1", THEIR_FILES))
    released = ("deep_ep/__init__.py", "deep_ep/utils.py", "deep_ep_cpp.py")
    environment.install(fake_wheel(tmp_path, "ferry_deep_ep", "0.1.0", released))
    environment.install(ours)
    assert environment.folders() == {"ferry_deep_ep"}
