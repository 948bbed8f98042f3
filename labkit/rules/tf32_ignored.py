"""A product in a build with `tf32=False`, on a release that uses TF32 all the same."""

from labkit.rules.rule import Rule

_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


rule = Rule(
    code="tf32-ignored",
    stage="guard",
    match=lambda node: f"{node.op_type} may round to TF32." if node.op_type in _PRODUCTS else None,
    fix="Accept TF32 with tf32=True, or leave the product to torch with build_hybrid.",
    example="g (float[64,64] a, float[64,64] b) => (float[64,64] y) { y = MatMul(a, b) }",
)
