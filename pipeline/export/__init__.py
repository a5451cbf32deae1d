"""Handing a model over: as a pack, or as a folder that answers with ONNX Runtime."""
