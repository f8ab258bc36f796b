"""The CUDA back end. With TRITON_INTERPRET=1 all of it but the graphs' capture runs on a CPU."""
