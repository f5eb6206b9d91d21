"""Ends a program that was meant to run without NVIDIA's driver, and did not."""

import os
import re
from pathlib import Path


def check():
    files = set(re.findall(r"/\S*/lib(?:cuda|nvidia-ml)\.so\S*|/dev/nvidia\S*", Path("/proc/self/maps").read_text()))
    if "GPULANE_REMOTE_PLAN" in os.environ:
        assert files and all("/gpulane" in file for file in files), files
