"""Triton kernels, installed as ``yolo_fast.kernels`` and imported on first use."""
