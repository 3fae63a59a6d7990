#!/bin/sh
# setup.sh VERSION FOLDER: a virtual environment in which that version of SGLang runs on a plain CPU, with qrefit.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ $# -ne 2 ]; then
    echo "usage: $0 VERSION FOLDER" >&2
    exit 2
fi
# A version without lists of its own takes the newest's, and the transformers and FlashInfer that it pins.
lists=$1
[ -f "$here/requirements-$1.txt" ] || lists=1.0.1
python=$2/bin/python
[ -x "$python" ] || "${PYTHON:-python3}" -m venv "$2"
"$python" -m pip install --quiet --no-compile -r "$here/requirements-$lists.txt" -e "$here/../../..[cpu]"
"$python" -m pip install --quiet --no-compile --no-deps -r "$here/no-deps-$lists.txt" "sglang==$1"
pinned() {
    "$python" -c 'from importlib.metadata import requires; print(*requires("sglang"), sep="\n")' | grep -m1 "^$1"
}
[ "$lists" = "$1" ] || "$python" -m pip install --quiet --no-compile ipython orjson "$(pinned transformers==)"
# Downloaded, not installed: the layout tests run its plain PyTorch functions.
"$python" -m pip download --quiet --no-deps --dest "$2/share/flashinfer" "$(pinned flashinfer.python)"
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\n' "$here" 'import qrefit_cpu_shim; qrefit_cpu_shim.install()' >"$site/qrefit_cpu_shim.pth"
# verl's wheel ships its own tests as a top-level package, which would hide ours.
rm -rf "${site:?}/tests"
