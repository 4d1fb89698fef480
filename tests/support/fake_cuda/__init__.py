"""Run rlcli's learner and sampler on CUDA tensors that have shapes, types and a device, but no data.

That finds a tensor on the wrong device or of the wrong type, and counts memory at the real sizes of real models.
It runs no kernel, and covers neither loading, Triton, bitsandbytes, FSDP nor NCCL.
"""
