"""The decoder in Triton. Under TRITON_INTERPRET=1 the same kernels run, slowly, on the CPU."""
