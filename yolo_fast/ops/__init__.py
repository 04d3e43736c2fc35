"""The verbs that work on every head. Importing this registers ``torch.ops.yolo_fast``."""
