#!/bin/sh
# Checks this machine, unpacks the bundle into a temporary folder, and runs the GPU check. Usage: sh run.sh --help
# PYTHON names the interpreter that has torch. The default is python3.
set -eu
here=$(dirname "$0")
python=${PYTHON:-python3}
fail() {
  echo "gpu-check: $1" >&2
  exit 1
}

command -v "$python" >/dev/null || fail "$python is not on PATH; name the interpreter that has torch in PYTHON"
"$python" "$here/requirements.py"

folder=$(mktemp -d "${TMPDIR:-/tmp}/gpu-bundle-XXXXXX")
trap 'rm -rf "$folder"' EXIT
trap 'exit 1' HUP INT TERM
tar --no-same-owner -xzf "$here/bundle.tar.gz" -C "$folder"
"$folder/bin/redis-server" --version >/dev/null ||
  fail "the bundle's redis-server does not run here; it needs a glibc as new as the bundle's, and a TMPDIR without noexec"

if [ -d "$folder/recording" ]; then
  set -- --recording "$folder"/recording/* "$@" # a later --recording overrides it
fi
export PATH="$folder/bin:$PATH" PYTHONPATH="$folder/scripts:$folder/studies:$folder/packages${PYTHONPATH:+:$PYTHONPATH}"
"$python" -P -m gpu_check "$@"
