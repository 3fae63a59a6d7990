#!/bin/sh
# setup.sh FOLDER: a virtual environment in which vLLM's wheel runs on a plain CPU, with qrefit.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ $# -ne 1 ]; then
    echo "usage: $0 FOLDER" >&2
    exit 2
fi
python=$1/bin/python
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$1"
"$python" -m pip install --quiet --no-compile --no-warn-conflicts -r "$here/requirements.txt" -e "$here/../../..[cpu]"
"$python" -m pip install --quiet --no-compile --no-deps -r "$here/no-deps.txt"
"$python" -m pip download --quiet --no-deps --dest "$1/share/flashinfer" -r "$here/wheels.txt"
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\n' "$here" 'import qrefit_cpu_start; qrefit_cpu_start.install()' >"$site/qrefit_cpu_start.pth"
