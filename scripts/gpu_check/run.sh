#!/bin/sh
# Unpacks the bundle beside this file, once, and runs the GPU check from it. Usage: sh run.sh --help
# PYTHON names the interpreter that has torch. The default is python3.
set -eu
archive=$(dirname "$0")/bundle.tar.gz
folder=${XDG_CACHE_HOME:-$HOME/.cache}/foretype/gpu-bundle-$(sha256sum <"$archive" | cut -c1-12)
python=${PYTHON:-python3}

if [ ! -d "$folder" ]; then
  mkdir -p "$folder.part"
  tar --no-same-owner -xzf "$archive" -C "$folder.part"
  mv "$folder.part" "$folder"
fi
"$python" "$folder/scripts/gpu_check/requirements.py" "$(cat "$folder/python-version")"

export PATH="$folder/bin:$PATH" PYTHONPATH="$folder/scripts:$folder/packages"
# Nine minutes, for machines that are lent for ten. A later --minutes overrides it.
exec "$python" -P -m gpu_check --minutes 9 "$@"
