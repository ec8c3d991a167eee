"""Machine code: how kernels are compiled and cached, and the vector instructions they use."""
