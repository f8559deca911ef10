"""Hatch's hook for `make_wheel.py`: adds the machine code, and marks the wheel as one for this platform and Python."""

import os

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShipMachineCode(BuildHookInterface):
    def initialize(self, version, build_data):
        build_data["force_include"][os.environ["TOKENMILL_SHIPPED"]] = "tokenmill/jit/shipped"
        build_data.update(pure_python=False, infer_tag=True)
