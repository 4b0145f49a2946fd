"""Steps that need whole matrices, for weights that are spread over ranks in any way.

`roles` says which weights are matrices, `plan` gives each an owner, `exchange` moves their pieces there and back,
and `polar` is the arithmetic. `MatrixOptimizer` joins these to the elementwise kernels.
"""
