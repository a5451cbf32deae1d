#!/usr/bin/env bash
# The GPU tests and the benchmarks, for a machine that has a usual PyTorch image and no network.
#   benchmarks/gpu.sh fetch [PYTHON]   where there is a network: fill build/wheels, for that version
#                                      of Python, and build/hub with the networks' settings (80 MB)
#   benchmarks/gpu.sh                  on the GPU machine: the tests, then the usual benchmarks
#   benchmarks/gpu.sh tests            the tests alone
#   benchmarks/gpu.sh ARGUMENTS        those benchmarks alone, with random weights
set -euo pipefail
cd "$(dirname "$0")/.."
if [ "${1:-}" = fetch ]; then
    python3 -m pip download --quiet --dest build/wheels --no-deps --only-binary=:all: \
        --python-version "${2:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        click dask distributed donfig et-xmlfile ftfy google-crc32c httpcore2 httpx2 huggingface-hub \
        'kernels<0.20' lazy-importer locket msgspec numcodecs open-clip-torch openpyxl partd \
        python-multipart starlette tblib timm 'tokenizers<0.24' tomlkit tornado 'transformers<6' \
        truststore uvicorn wcwidth xlrd xlsxwriter zarr zict zstandard
    exec python3 -m benchmarks.networks outline build/hub
fi
if [ -d build/wheels ] && [ ! -d build/site ]; then
    python3 -m pip install --quiet --no-index --no-deps --target build/site build/wheels/*.whl
fi
export PYTHONPATH=$PWD:$PWD/build/site:$PWD/benchmarks/older_python
if [ -d build/hub ]; then
    export HF_HUB_CACHE=$PWD/build/hub HF_HUB_OFFLINE=1
    python3 -m benchmarks.networks fill build/hub
fi
status=0
if [ "${1:-tests}" = tests ]; then
    TEST_DEVICE=cuda OMP_NUM_THREADS=2 python3 -m pytest -q --tb=short --numprocesses 8 \
        tests/test_gpu.py tests/pretrained/test_on_gpu.py tests/devices/commands.py || status=$?
    [ $# = 0 ] || exit $status
    set -- resnet siglip blip train evaluate finetune
fi
python3 -m benchmarks --repeats 2 --weights random "$@"
exit $status
