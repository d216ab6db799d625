import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def _gpu():
    # Not a skip: a run that tested nothing must not look like a pass.
    if not torch.cuda.is_available():
        pytest.exit("the GPU tests need a CUDA device, and torch sees none", returncode=2)
