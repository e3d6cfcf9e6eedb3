"""Compiles a Definition to the Tables that the CPU and GPU backends read."""
