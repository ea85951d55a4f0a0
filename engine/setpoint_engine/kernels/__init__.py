"""The decoder's arithmetic behind one interface: a PyTorch reference and native CPU kernels."""
