"""The reference transformer and a GPT-2 train as they do in PyTorch. benchmarks/parity.py runs both libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import NOT_ON_XPU, required

ROOT = Path(__file__).parents[2]


@NOT_ON_XPU
@pytest.mark.slow
def test_ten_training_steps(device):
    required("torch")
    command = [sys.executable, ROOT / "benchmarks/parity.py", "--device", device.type]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=600)
    models = json.loads(printed)
    assert list(models) == ["micro", "nano", "gpt2"]
    for name, losses in models.items():
        for mode in ("eager", "compiled"):
            np.testing.assert_allclose(losses[mode], losses["torch"], rtol=0, atol=1e-4, err_msg=f"{name}, {mode}")
        assert losses["torch"][9] < losses["torch"][0] - 0.1, name
