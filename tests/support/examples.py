"""A graph that shows each finding. Rules that a check probes for carry their own."""

from labkit.graph.rules.registry import RULES

EXAMPLES = {code: rule.example for code, rule in RULES.items() if rule.example} | {
    "misread": ("g (double[4] x) => (double[4] y) { y = Neg(x) }"),
    "plugin-operator": """<ir_version: 8, opset_import: ["" : 11, "mmdeploy" : 1]>
        g (float[1,2,4,4] x, float[1,3,3,2] grid) => (float[1,2,3,3] y)
        { y = mmdeploy.grid_sampler<align_corners=1>(x, grid) }""",
    "if-shape-mismatch": """g (float[n,4] x) => (float[m,4] y)
        <int64[1] zero = {0}, int64[1] two = {2}> {
        rows = Shape<end=1>(x)  odd = Mod(rows, two)  even = Equal(odd, zero)
        y = If(even) <then_branch = a () => (float[n,4] p) { p = Relu(x) },
                      else_branch = b () => (float[k,4] q) { q = Concat<axis=0>(x, x) }>
    }""",
    "conv-plus-fill": """g (float[1,32,t] x, float[32,32,3] w) => (float[1,32,t] y) {
        c = Conv<pads=[1,1]>(x, w)  s = Shape(c)  z = ConstantOfShape(s)  y = Add(c, z) }""",
    "if-rank-mismatch": (
        """g (float[n,4] x) => (float[m] y)
        <int64[1] one = {1}, int64[1] zero = {0}, int64[1] flat = {-1}> {
        rows = Shape<end=1>(x)
        single = Equal(rows, one)
        z = If(single) <then_branch = a () => (float[4] p) { p = Squeeze(x, zero) },
                        else_branch = b () => (float[n,4] q) { q = Identity(x) }>
        y = Reshape(z, flat)
    }"""
    ),
    "sequence": (
        """g (float[2,3] x) => (float[2,3] y) { none = SequenceEmpty()
        one = SequenceInsert(none, x)  y = ConcatFromSequence<axis=0>(one) }"""
    ),
    "unknown-operator": ("g (float[4] x) => (float[4] y) { y = local.Mine(x) }"),
    "data-dependent-shape": ("g (float[4] x) => (int64[1,n] y) { y = NonZero(x) }"),
    "parser-refused": ("g (float[2,3,3] x) => (float[2] y) { y = Det(x) }"),
    "build-failed": (
        """g (float[1,2,8,8] x, float[2,2,3,3] w) => (float[1,2,10,10] y)
        { y = ConvTranspose(x, w) }"""
    ),
    "fails-in-range": (
        "g (float[n,3,4] x) => (float[n,12] y) <int64[2] to = {2, 12}> { y = Reshape(x, to) }"
    ),
    "dft": ("g (float[2,8,1] x) => (float[2,5,2] y) { y = DFT<onesided=1>(x) }"),
    "stft": (
        """g (float[1,32,1] x, float[8] window) => (float[1,7,5,2] y)
        <int64 step = {4}> { y = STFT(x, step, window) }"""
    ),
    "fused-operator": (
        "g (float[2,8] x, float[8] b) => (float[2,8] y) { y = com.microsoft.BiasGelu(x, b) }"
    ),
    "bit-operation": ("g (int32[4] x, int32[4] mask) => (int32[4] y) { y = BitwiseAnd(x, mask) }"),
    "scatter-reduction": (
        """g (float[4] x, float[2] more) => (float[4] y) <int64[2,1] at = {1, 1}>
        { y = ScatterND<reduction="add">(x, at, more) }"""
    ),
    "einsum-capitals": (
        """g (float[2,3] x, float[3,4] w) => (float[4,2] y)
        { y = Einsum<equation="a B, B A -> A a">(x, w) }"""
    ),
    "scatter-too-many": (
        """g (float[2,3] x, float[2,1] one) => (float[2,3] y)
        <int64[2,4] at = {0, 0, 1, 1, -1, 2, 2, -1}, int64[2] four = {2, 4}>
        { more = Expand(one, four)  y = ScatterElements<axis=1>(x, at, more) }"""
    ),
    "topk-too-large": (
        "g (float[1,5000] x) => (float[1,4000] y) <int64[1] k = {4000}> { y, i = TopK(x, k) }"
    ),
    "batchnorm-training": (
        """g (float[4,2,8] x) => (float[4,2,8] y) <float[2] one = {1, 1}>
        { y, mean, var = BatchNormalization<training_mode=1>(x, one, one, one, one) }"""
    ),
    "non-finite-output": (
        "g (float[4] x) => (float[4] y) { size = Abs(x)  below = Neg(size)  y = Log(below) }"
    ),
    "engine-mismatch": (
        """g (float[3,2,4] x, float[1,32,4] w, float[1,32,8] r, float[1,2,8] state)
        => (float[3,1,2,8] y)
        { y = LSTM<hidden_size=8, clip=0.3>(x, w, r, "", "", state, state) }"""
    ),
    "metric-missed": (
        """g (float[64,2] x) => (float[64,2] y) <float offset = {1000}>
        { y = Add(x, offset) }"""
    ),
    "max-pool-indices": (
        """g (float[1,2,4,4] x) => (float[1,2,2,2] y, int64[1,2,2,2] at)
        { y, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) }"""
    ),
    "pool-options": (
        """g (float[1,2,6,6] x) => (float[1,2,4,4] y)
        { y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x) }"""
    ),
    "max-unpool": (
        """g (float[1,1,2,2] x) => (float[1,1,4,4] y) <int64[1,1,2,2] at = {5, 2, 8, 15}>
        { y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(x, at) }"""
    ),
    "infinite-constant": (
        "g (float[4] x) => (float[4] y) <float low = {-inf}> { y = Mul(x, low) }"
    ),
    "fp16-overflow": (
        """g (float[64] x) => (float[64] y) <float gain = {1000}>
        { loud = Mul(x, gain)  square = Mul(loud, loud)  y = Sqrt(square) }"""
    ),
    "fp16-constant-overflow": (
        """g (float16[1,4] x, float16[1,4] mask) => (float16[1,4] y) <float low = {-1e12}>
        { narrow = Cast<to=10>(low)  hidden = Mul(mask, narrow)  scores = Add(x, hidden)
          y = Softmax(scores) }"""
    ),
    "fp64-needed": (
        """g (float[64] x) => (float[64] y) <double offset = {1e7}>
        { wide = Cast<to=11>(x)  high = Add(wide, offset)  low = Sub(high, offset)
          y = Cast<to=1>(low) }"""
    ),
    "coordinates-rounded": (
        """g (float[1,1,512,512] x, float[1,8,8,2] grid) => (float[1,1,8,8] y)
        { y = GridSample(x, grid) }"""
    ),
    "precision-loss": (
        """g (float[64] x) => (float[64] y) <float offset = {3000}>
        { high = Add(x, offset)  y = Sub(high, offset) }"""
    ),
    "tf32-ignored": ("g (float[64,64] a, float[64,64] b) => (float[64,64] y) { y = MatMul(a, b) }"),
    "zero-point": (
        """g (float[4,8] x) => (float[4,8] y) <float scale = {0.02}, int8 zero = {-20}> {
        codes = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(codes, scale, zero) }"""
    ),
    "int8-convolution": (
        """g (float[1,16,8,8] x, float[16,16,3,3] w) => (float[1,16,6,6] y)
        <float scale = {0.03125}, int8 zero = {0}> {
        p = QuantizeLinear(x, scale, zero)  a = DequantizeLinear(p, scale, zero)
        q = QuantizeLinear(w, scale, zero)  b = DequantizeLinear(q, scale, zero)
        y = Conv(a, b) }"""
    ),
    "integer-operator": (
        """g (float[4,2] x) => (float[4,2] y) <int8[2,2] w = {3, -50, 20, 7}> {
        codes, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(codes, w, zero)
        floats = Cast<to=1>(sums)  y = Mul(floats, scale) }"""
    ),
    "uint8-inside": (
        "g (uint8[2,3] x) => (float[3,2] y) { turned = Transpose(x)  y = Cast<to=1>(turned) }"
    ),
    "resize-antialias": (
        """g (float[1,1,8,8] x) => (float[1,1,4,4] y) <float[4] scales = {1, 1, 0.5, 0.5}>
        { y = Resize<antialias=1, mode="linear">(x, "", scales) }"""
    ),
    "resize-options": (
        """g (float[1,1,4,6] x) => (float[1,1,6,9] y) <int64[2] sizes = {9, 9}>
        { y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, "", "", sizes) }"""
    ),
    "grid-sample-misread": (
        """g (float[1,2,8,8] x, float[1,6,6,2] grid) => (float[1,2,6,6] y)
        { y = GridSample<mode="linear">(x, grid) }"""
    ),
    "affine-grid": (
        """g (float[1,2,3] theta) => (float[1,4,5,2] grid) <int64[4] size = {1, 1, 4, 5}>
        { grid = AffineGrid(theta, size) }"""
    ),
    "grid-sample-5d": (
        """g (float[1,2,4,4,4] x, float[1,3,3,3,3] grid) => (float[1,2,3,3,3] y)
        { y = GridSample(x, grid) }"""
    ),
    "col2im": (
        """g (float[1,18,16] x) => (float[1,2,6,6] y)
        <int64[2] image = {6, 6}, int64[2] block = {3, 3}> { y = Col2Im(x, image, block) }"""
    ),
    "roi-align": (
        """g (float[1,2,8,8] x) => (float[1,2,2,2] y)
        <float[1,4] boxes = {1, 1.5, 6, 7}, int64[1] images = {0}>
        { y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, images) }"""
    ),
    "deform-conv": (
        """g (float[1,2,5,5] x, float[3,2,2,2] w, float[1,8,4,4] offsets) => (float[1,3,4,4] y)
        { y = DeformConv(x, w, offsets) }"""
    ),
}
