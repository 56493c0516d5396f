"""Machine code for convolutions: emitted, compiled, cached and launched from Python.

The plumbing is `isa`, `emit`, `routine`, `jit`, `openmp` and `program`. Every other module is a kernel:
routines that emit the code, beside a function that cuts the work into tasks and schedules them.
This package needs NumPy and llvmlite, and never imports torch.
"""
