"""The suite runs on 8 simulated devices, with the simulator's checks on. The CPU is the default."""

import os

os.environ.setdefault("JAX_NPU_RUNTIME", "simulator")
os.environ.setdefault("JAX_NPU_DEVICE_COUNT", "8")
os.environ.setdefault("ASCEND_SIMULATOR_CHECK", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # The oracle for sharded programs.
