#!/bin/sh
# Runs a script of this folder with the first Python that is new enough.
script=$(dirname "$0")/$1
shift
for python in python3 python python3.14 python3.13 python3.12 python3.11 python3.10; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' </dev/null >/dev/null 2>&1; then
        exec "$python" "$script" "$@"
    fi
done
echo "localspec set-up: Python 3.10 or newer is needed, and none is on the PATH." >&2
exit 1
