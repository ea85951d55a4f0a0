"""The decoder's arithmetic behind one interface: a PyTorch reference, native CPU kernels, and Triton."""
