"""Python runs this at its start when the folder is on PYTHONPATH."""

import importlib.util
import os
import sys

if os.environ.get("CM_SIMULATED_GPU"):
    # By its path, so that the checkout need not be on sys.path.
    package = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    spec = importlib.util.spec_from_file_location("tests.simulated_gpu", package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("tests.simulated_gpu.loading").load_with_torch()
