"""Runs Triton kernels in a child process."""
