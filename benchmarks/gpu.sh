#!/usr/bin/env bash
# The GPU tests and the benchmarks, for a machine that has a usual PyTorch image and no network.
#   benchmarks/gpu.sh fetch [PYTHON]   where there is a network: fill build/wheels, for that version
#                                      of Python, and build/hub with the pretrained networks (3 GB)
#   benchmarks/gpu.sh [ARGUMENTS]      on the GPU machine; arguments go to the benchmarks
#   benchmarks/gpu.sh tests            there, the tests alone
set -euo pipefail
cd "$(dirname "$0")/.."
NETWORKS=(google/siglip-base-patch16-224 facebook/dinov2-base Salesforce/blip-vqa-base
    sentence-transformers/all-MiniLM-L6-v2)
if [ "${1:-}" = fetch ] || [ "${1:-}" = wheels ]; then
    python3 -m pip download --quiet --dest build/wheels --no-deps --only-binary=:all: \
        --python-version "${2:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        dask distributed donfig et-xmlfile google-crc32c httpcore2 httpx2 huggingface-hub locket \
        msgspec numcodecs openpyxl partd pydicom python-multipart starlette tblib \
        tornado transformers truststore uvicorn xlrd xlsxwriter zarr zict zstandard
    [ "$1" = wheels ] && exit  # without the networks, only the ResNets' parts can run
    exec python3 - "${NETWORKS[@]}" <<'END'
import sys
from huggingface_hub import snapshot_download
for name in sys.argv[1:]:
    snapshot_download(name, cache_dir="build/hub", allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"])
END
fi
if [ -d build/wheels ] && [ ! -d build/site ]; then
    python3 -m pip install --quiet --no-index --no-deps --target build/site build/wheels/*.whl
fi
export PYTHONPATH=$PWD:$PWD/build/site
status=0
python3 -m pytest -q tests/test_gpu.py tests/pretrained/test_on_gpu.py || status=$?
TEST_DEVICE=cuda python3 -m pytest -q --tb=short tests/devices/commands.py || status=$?
[ "${1:-}" = tests ] && exit $status
if [ -d build/hub ]; then
    export HF_HUB_CACHE=$PWD/build/hub HF_HUB_OFFLINE=1
    [ $# -gt 0 ] || set -- resnet siglip encoders blip train evaluate finetune
else
    [ $# -gt 0 ] || set -- resnet train evaluate finetune
    set -- --set word_vectors=none "$@"
fi
python3 -m benchmarks --repeats 2 --weights random "$@"
exit $status
