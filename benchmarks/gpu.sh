#!/usr/bin/env bash
# The GPU tests and every benchmark, for a machine with CUDA torch and no network.
#   benchmarks/gpu.sh wheels            where there is a network: fill build/wheels
#   benchmarks/gpu.sh [OPTIONS]         on the GPU machine; options go to the benchmarks
set -euo pipefail
cd "$(dirname "$0")/.."
packages=(click "dask[distributed]" filelock h5py huggingface_hub hypothesis msgspec pyarrow pytest
    regex safetensors tensorstore tokenizers tqdm zarr)
if [ "${1:-}" = wheels ]; then
    exec python3 -m pip download --quiet --dest build/wheels "${packages[@]}"
fi
[ ! -d build/wheels ] || python3 -m pip install --quiet --no-index --find-links build/wheels "${packages[@]}"
export PYTHONPATH=$PWD
status=0
python3 -m pytest -q tests/test_gpu.py || status=$?
python3 -m benchmarks "$@"
exit $status
