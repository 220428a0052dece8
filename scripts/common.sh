# Set-up shared by the scripts. Each step is skipped when its result is already there.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

step() { printf '\n== %s (at %d s)\n' "$*" "$SECONDS" >&2; }

install_packages() {
  if ! command -v apt-get > /dev/null; then
    echo "No apt-get here, so these must be installed already: $*" >&2
    return
  fi
  local package missing=() root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  ((EUID == 0)) || root=(sudo)
  step "Installing ${missing[*]}"
  "${root[@]}" apt-get update -qq >&2
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

enter_venv() {
  install_packages g++ libfabric-dev libhwloc-dev make python3-dev python3-venv
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
}

# Prints the requirements that pyproject.toml lists for building, and for the extras named.
requirements() {
  pip install -q 'tomli; python_version < "3.11"' >&2
  python - "$@" << 'END'
import sys
toml = __import__("tomllib" if sys.version_info >= (3, 11) else "tomli")
with open("pyproject.toml", "rb") as file:
    config = toml.load(file)
extras = [config["project"]["optional-dependencies"][name] for name in sys.argv[1:]]
print(*sum(extras, config["build-system"]["requires"] + config["project"]["dependencies"]), sep="\n")
END
}
