#!/bin/sh
# setup.sh VERSION FOLDER: a virtual environment in which that version of SGLang runs on a plain CPU, with qrefit.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ $# -ne 2 ] || [ ! -f "$here/requirements-$1.txt" ]; then
    echo "usage: $0 1.0.1|0.5.12 FOLDER" >&2
    exit 2
fi
python=$2/bin/python
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$2"
"$python" -m pip install --quiet --no-compile -r "$here/requirements-$1.txt" -e "$here/../../..[cpu]"
"$python" -m pip install --quiet --no-compile --no-deps -r "$here/no-deps-$1.txt"
"$python" -m pip download --quiet --no-deps --dest "$2/share/flashinfer" -r "$here/wheels-$1.txt"
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\n' "$here" 'import qrefit_cpu_shim; qrefit_cpu_shim.install()' >"$site/qrefit_cpu_shim.pth"
# verl's wheel ships its own tests as a top-level package, which would hide ours.
rm -rf "${site:?}/tests"
