"""The float32 matmul, at sizes around the borders of its tiles and blocks."""

import numpy as np
import paddle
from hypothesis import example, given
from hypothesis import strategies as st

from fleetx.ops.linear import matmul
from fleetx.ops.runtime import native


@given(
    st.sampled_from([1, 17, 23, 97, 132, 133, 200]),
    st.sampled_from([1, 9, 16, 100, 281]),
    st.sampled_from([3, 48, 49, 515, 1027]),
    st.lists(st.booleans(), min_size=3, max_size=3),
)
@example(135, 4200, 500, [False, True, True])  # several blocks of columns
@example(17, 1, 1027, [True, False, False])  # a single transposed row has both strides 1
def test_a_row_is_right_and_has_the_same_bits_alone_and_with_more_threads(rows, cols, depth, flags):
    (turns_a, turns_b, adds), rng = flags, np.random.default_rng(0)
    shapes = (rows, depth), (depth, cols), (rows, cols), cols
    a, b, c, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)

    def product(a, c, threads):
        sizes = len(a), cols, depth
        given = a.T if turns_a else a, b.T if turns_b else b, c, bias
        *matrices, offset = (paddle.to_tensor(np.ascontiguousarray(x)) for x in given)
        options = {"transpose_a": turns_a, "transpose_b": turns_b, "accumulate": adds}
        try:
            native.call("set_threads", threads)
            return matmul(*matrices, sizes, bias=offset, **options).numpy()
        finally:
            native.call("set_threads", native.thread_count())

    found, expected = product(a, c, 1), a.astype(np.float64) @ b + bias + adds * c
    np.testing.assert_allclose(found, expected, atol=1e-5 * depth**0.5)
    np.testing.assert_array_equal(product(a, c, 3), found)
    np.testing.assert_array_equal(product(a[-1:], c[-1:], 1), found[-1:])
