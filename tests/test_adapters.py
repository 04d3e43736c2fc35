import subprocess
import sys

import hosts


def test_importing_the_adapters_imports_no_host():
    code = "import sys, yolo_fast.adapters; print({'ultralytics', 'torchvision'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_example_of_a_detector_of_ones_own():
    variables = hosts.run_examples("adapters.md", "A detector of your own")
    assert variables["pred"][0].grad.abs().sum() > 0
    assert variables["detections"].boxes.shape == (2, 300, 4)
