import subprocess
import sys

import pytest

PROGRAM = """
import sys, linf_plugins, timm, torchattacks
assert timm.is_model("linf_dist_tiny") and hasattr(torchattacks, "PyramidAttack")
print(*{name.split(".")[1] for name in sys.modules if name.startswith("linf_plugins.")})
"""


@pytest.mark.slow
def test_importing_registers_the_models_and_attacks_and_loads_little_else():
    loaded = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout.split()
    assert "models" in loaded
    assert not {"cli", "bench", "report", "training", "evaluation"} & set(loaded)
