#!/usr/bin/env bash
# Installs each learner's extra for `FOLDER/NAME/bin/python -m pytest -n 0 -m backends -k NAME`. Their pins conflict, so
# each gets an environment of its own. It lies over the active one, which has torch, and holds only what else it needs.
set -euo pipefail
folder=${1:?usage: backends.sh FOLDER [NAME...]}
shift
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
[ $# -gt 0 ] || set -- megatron veomni automodel torchtitan

for name; do
    python -m venv --without-pip "$folder/$name"
    echo "import site; site.addsitedir('$(python -c "$packages")')" >"$("$folder/$name/bin/python" -c "$packages")/under.pth"
    "$folder/$name/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "$(dirname "$0")/../..[$name]"
done
