"""A stand-in for a GPU, on which the CUDA code runs unchanged on a machine that has none.

    python -m benchmarks.standin_gpu [--no-data] COMMAND...

In the command, and in every Python process under it, `cuda` tensors are host memory, and NCCL is a
small library that moves that memory through sockets. The stand-in raises where a GPU would fail or
stall. Read device.py first, which lists those cases, and then install.py, which patches torch.

There are two modes:

- By default the kernels run in Triton's interpreter, so outputs are real. Only tiny models are
  quick enough.
- With `--no-data` they are compiled for an H100, and Triton's real launcher hands them to a stub
  driver, which checks each launch and computes nothing. A model can have any size, and every number
  read from the device is 0.

The stand-in says nothing about a GPU's speed, or about races between streams, because all work is
done as it is issued.
"""
