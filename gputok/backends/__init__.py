"""Where encoding runs: the CPU, the GPU, and the choice and checks between them."""
