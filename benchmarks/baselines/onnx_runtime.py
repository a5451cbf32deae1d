"""Time SigLIP's image tower in ONNX Runtime, in float32, on pixels that are already prepared.

Exporting and loading are not timed. The graph is kept at the path that is given.
"""

import argparse
import json
import os
import time
from pathlib import Path

import numpy as np

BATCH, BATCHES = 8, 4


def export(source: str, graph: Path) -> None:
    import torch
    import transformers

    model = transformers.SiglipVisionModel.from_pretrained(source, vision_use_head=False).eval()
    torch.onnx.export(model, (torch.zeros(BATCH, 3, 224, 224),), graph, verbose=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the checkpoint's name or folder")
    parser.add_argument("graph", type=Path)
    args = parser.parse_args()
    if not args.graph.exists():
        export(args.source, args.graph)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(args.graph, providers=["CPUExecutionProvider"])
    pixels = np.random.default_rng(0).uniform(-1, 1, (BATCH, 3, 224, 224)).astype(np.float32)
    inputs = {session.get_inputs()[0].name: pixels}
    session.run(None, inputs)
    began = time.perf_counter()
    for _ in range(BATCHES):
        session.run(None, inputs)
    print(json.dumps({"rate": BATCH * BATCHES / (time.perf_counter() - began)}))


if __name__ == "__main__":
    main()
