"""Converts ONNX and PyTorch models into cases, for `tvmbench import`."""
