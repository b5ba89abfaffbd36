"""The grouped product: each group's rows times its expert's matrix, `yᵀ = W[e]·xᵀ`.

A block stays on its SM and takes one tile after another from a table that is made on the device. A tile is up to 64,
128 or 192 rows of one group by 256 rows of weights. Tiles of the same rows or of the same expert run at the same
time, and can meet in L2.

1. The producer fills a ring of stages with 64 columns of x and of the dense weights. Rows that lie in order come by
   TMA, and a token's row by `cp.async`, so that no gathered copy of x exists. Packed codes have a ring of their own,
   256 columns a stage.
2. Each consumer owns two bands of 64 rows of weights, the left operands of wgmma. It unpacks packed ones in registers,
   one while the other's product runs. The two are either neighbours, or the same rows of a gate and an up matrix.
3. The epilogue applies SwiGLU to such a pair, and transposes the float32 sums on their way out.

The weights are the left operand because only that one can come from registers. For the backward pass, wgmma reads
them transposed from shared memory, and there it is the producer that unpacks them.
"""
