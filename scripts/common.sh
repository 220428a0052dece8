# Set-up shared by the scripts. Each step is skipped when its result is already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
mkdir -p build

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2; }

install_packages() {
  if ! command -v apt-get > /dev/null; then
    echo "No apt-get here, so these must be installed already: $*" >&2
    return
  fi
  local package missing=() apt=(flock build/apt.lock env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || { touch build/apt.lock && apt=(sudo "${apt[@]}"); }
  step "Installing ${missing[*]}"
  "${apt[@]}" update >&2 && "${apt[@]}" install --no-install-recommends "${missing[@]}" >&2
}

activate_venv() {
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
  # Without bytecode, every process that imports torch compiles it first.
  unset PYTHONDONTWRITEBYTECODE
  # While this file is there, .venv also sees the packages of the Python that made it.
  outer_packages=$(python -c 'import site; print(site.getsitepackages()[0])')/outer-packages.pth
  build_tools=(cmake ninja 'pip>=23.1' 'tomli; python_version < "3.11"')
}

# uv installs several times faster than pip, but does not read its settings.
install_uv() {
  local index
  index=${PIP_INDEX_URL:-$(pip config get global.index-url 2> /dev/null || true)}
  [[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
  export UV_HTTP_TIMEOUT=${UV_HTTP_TIMEOUT:-300}
  [[ -x .venv/bin/uv ]] || pip install -q uv >&2
}

# For development, with packages of its own.
enter_venv() {
  install_packages ccache g++ libfabric-dev make python3-dev python3-venv
  activate_venv
  rm -f "$outer_packages"
  install_uv
  uv pip install -q "${build_tools[@]}"
}

# Prints the requirements that pyproject.toml lists for building, for running, and for the extras named.
requirements() {
  python - "$@" << 'END'
import sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
with open("pyproject.toml", "rb") as file:
    config = toml.load(file)
extras = [config["project"]["optional-dependencies"][name] for name in sys.argv[1:]]
print(*sum(extras, config["build-system"]["requires"] + config["project"]["dependencies"]), sep="\n")
END
}

install_requirements() { requirements "$@" | uv pip install -q -r -; }

# Sets `options` for a build of the library. The trees in build/ that use the same ones compile it once.
# With `quick`, the kernels are only checked, and not made to run. They are for Ampere, which has the fewest features.
share_builds() {
  options=(CMAKE_BUILD_TYPE=Release FERRY_WERROR=ON "Python_EXECUTABLE=$VIRTUAL_ENV/bin/python")
  if [[ $1 == quick ]]; then
    options+=(FERRY_BUILD_QUICK_KERNELS=ON CMAKE_CUDA_ARCHITECTURES=86-real)
  else
    options+=(FERRY_BUILD_QUICK_KERNELS=OFF CMAKE_CUDA_ARCHITECTURES=native)
  fi
  # pip would name the compiler differently, and the name is part of the cache's key.
  export CXX=${CXX:-c++}
  if command -v ccache > /dev/null; then
    export CCACHE_DIR=$PWD/build/ccache CCACHE_BASEDIR=$PWD CCACHE_DEPEND=1
    options+=(CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache)
  fi
}

# Usage: build_sanitized address|thread TARGET...
# Builds in the folder of that name. UBSan and the fuzzers' counters come with `address`.
build_sanitized() {
  local kind=$1 checks=(-DFERRY_SANITIZE=thread -DFERRY_LIBFABRIC=OFF)
  shift
  [[ $kind == thread ]] || checks=("-DFERRY_SANITIZE=address,undefined" -DFERRY_LIBFABRIC=ON -DFERRY_FUZZ=ON)
  install_packages clang libclang-rt-dev libgmock-dev libgtest-dev llvm
  cmake -S . -B "build/$kind" -G Ninja --log-level WARNING -DCMAKE_CXX_COMPILER=clang++ \
    -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DFERRY_TESTS=ON "${checks[@]}" \
    -DFERRY_{CUDA,NIXL,NVSHMEM,GIN}=OFF
  cmake --build "build/$kind" --target "$@"
}

# The sanitizers of older compilers cannot start under the address randomisation of newer kernels.
with_fixed_addresses() {
  if setarch -R true 2> /dev/null; then setarch -R "$@"; else "$@"; fi
}
