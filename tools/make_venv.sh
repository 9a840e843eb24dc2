#!/bin/sh
# Make a virtual environment with the Python in .python-version, whatever the machine's default is.
set -eu
venv=$1
version=$(cat .python-version)

if "$venv/bin/python" -m pip --version 2>/dev/null | grep -qF "(python $version)"; then
    exit 0
fi
if "python$version" -m venv --clear "$venv" 2>/dev/null; then
    exit 0
fi

# uv finds that Python where it is not on the PATH, and otherwise downloads it.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if ! uv=$(command -v uv); then
    # From outside the project, where pyenv would insist on .python-version.
    (cd "$scratch" && python3 -m venv . && bin/python -m pip install --quiet uv)
    uv=$scratch/bin/uv
fi
# Where it cannot be downloaded, a later Python will do.
"$uv" venv --clear --seed --python "$version" "$venv" || "$uv" venv --clear --seed --python ">=$version" "$venv"
