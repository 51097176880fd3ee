# Sourced by the other scripts, in the repository root.
# RANKWISE_VENV is the environment directory, and RANKWISE_PYTHON is the interpreter that creates it.
venv=${RANKWISE_VENV:-.venv}

# Usage: get_python_version INTERPRETER. Prints MAJOR.MINOR.
get_python_version() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])'
}

# Usage: require_python_3_14 REASON. Exits unless $venv uses Python 3.14.
require_python_3_14() {
  [ "$(get_python_version "$venv/bin/python")" = 3.14 ] && return
  echo "$0 needs Python 3.14, because $1. Set RANKWISE_PYTHON=python3.14 RANKWISE_VENV=.venv-3.14." >&2
  exit 1
}
