"""Runs the sweep's command line."""

import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Looks for GPUs in a way that a fork survives.

from graphs.models.command import main

sys.exit(main())
