"""The kernels on either side of the scan, where each key channel has its own decay (Kimi Delta Attention).

γ is then a vector for each token, and no longer factors out of the products in `chunks`. It goes into their operands:

    Qs = Q ⊙ exp(γ)         Ks = K ⊙ exp(γ)        Kw = K ⊙ exp(γlast − γ)
    query = scale·rq        read = rk              write = rk·β
    E = solve·(V − read ⊙ Ks S)        O = query ⊙ Qs S + P E        S ← exp(γlast) ⊙ S + Kwᵀ(write ⊙ E)

`prepare` writes these for the scan, which is the one that a single gate uses, and `gradients` follows the reverse scan.
In G and P, the sum over channels of `x[i]·k[j]·exp(γi − γj)` takes the place of `(X Kᵀ) ⊙ D`. `levels` makes that a
matrix product for any decay.
"""
