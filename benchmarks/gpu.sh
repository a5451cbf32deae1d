#!/usr/bin/env bash
# The GPU tests and the benchmarks, for a machine that has a usual PyTorch image and no network.
#   benchmarks/gpu.sh wheels [PYTHON]   where there is a network: fill build/wheels for that version
#   benchmarks/gpu.sh [ARGUMENTS]       on the GPU machine; arguments go to the benchmarks
set -euo pipefail
cd "$(dirname "$0")/.."
if [ "${1:-}" = wheels ]; then
    exec python3 -m pip download --quiet --dest build/wheels --no-deps --only-binary=:all: \
        --python-version "${2:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        msgspec dask distributed locket partd tblib tornado zict
fi
if [ -d build/wheels ] && [ ! -d build/site ]; then
    python3 -m pip install --quiet --no-index --no-deps --target build/site build/wheels/*.whl
fi
export PYTHONPATH=$PWD:$PWD/build/site
status=0
python3 -m pytest -q tests/test_gpu.py || status=$?
[ $# -gt 0 ] || set -- extract train finetune
python3 -m benchmarks --images 20000 --questions 443757 --weights random "$@"
exit $status
