"""What the flash-attention kernels share: the online softmax, the forward loop and the backward step."""
