import numpy as np
import pytest

from edgefsl.matchers.row_blocks import join_rows, multiply_rows, split_rows


@pytest.mark.parametrize("row_count", [0, 1, 192, 193, 500])
@pytest.mark.parametrize("vector_count", [1, 60])
@pytest.mark.parametrize("transform", [np.asarray, np.tril, np.zeros_like])
def test_blocks_hold_and_multiply_as_the_matrix_does(row_count, vector_count, transform):
    rng = np.random.default_rng(row_count)
    matrix = transform(rng.standard_normal((row_count, 500), np.float32))
    vectors = rng.standard_normal((vector_count, 500), np.float32)
    blocks = split_rows(matrix)
    np.testing.assert_array_equal(join_rows(blocks, 500), matrix)
    np.testing.assert_allclose(multiply_rows(blocks, vectors), vectors @ matrix.T, atol=1e-3)


def test_a_triangular_matrix_takes_under_two_thirds_of_the_memory():
    matrix = np.tril(np.ones((768, 768), np.float32))
    assert sum(block.nbytes for block in split_rows(matrix)) < matrix.nbytes * 2 / 3
