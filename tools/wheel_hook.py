"""Hatch's hook for `make_wheel.py`: adds the machine code, and marks the wheel as one for this platform and Python."""

import os

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

# The code links to no library. It looks up a few functions of ISO C and POSIX by name alone, and any glibc has them.
MANYLINUX = "manylinux_2_17_"


class ShipMachineCode(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data["force_include"][os.environ["TOKENMILL_SHIPPED"]] = "tokenmill/jit/shipped"
        build_data.update(pure_python=False, infer_tag=True)
        if tag := next((tag for tag in sys_tags() if tag.platform.startswith(MANYLINUX)), None):
            build_data["tag"] = str(tag)
