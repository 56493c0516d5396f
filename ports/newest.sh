#!/usr/bin/env bash
# newest.sh FOLDER: the newest Python that every dependency has wheels for, with the newest of each. Needs micromamba.
# shellcheck source=ports/installing.sh
source "$(dirname "$0")/installing.sh"

version=3.14

[ -e "$work/python$version" ] || micromamba create --quiet --yes --root-prefix "$work/mamba" \
    --prefix "$work/python$version" --channel conda-forge "python=$version" python-gil
tool uv venv --quiet --allow-existing --python "$work/python$version/bin/python" "$work"
install_wheels "$work/lib/python$version/site-packages" --python "$work" --exact --upgrade "${project}[test,heic,video,sleap]"
