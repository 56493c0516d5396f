#!/usr/bin/env bash
# lowest.sh FOLDER: Python 3.11, with each dependency at exactly the lowest version that pyproject.toml admits.
# shellcheck source=ports/installing.sh
source "$(dirname "$0")/installing.sh"

install_dependencies() {
    tool uv venv --quiet --allow-existing --python 3.11 "$work"
    # Not uv's `--resolution lowest-direct`, which passes in silence over a bound that cannot be installed.
    grep -oE '"[A-Za-z0-9-]+>=[^"]+"' "$project/pyproject.toml" | tr -d '"' | sed 's/>=/==/' >"$work/bounds.txt"
    install_wheels "$work/lib/python3.11/site-packages" --python "$work" --exact --constraints "$work/bounds.txt" \
        "${project}[test,heic,video,sleap]"
}

once install_dependencies "$project/pyproject.toml"
