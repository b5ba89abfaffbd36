import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._common import checks


def test_sizes_are_bound_by_the_first_array():
    shapes = checks.Shapes()
    shapes.floats("q", np.zeros((2, 3, 4, 5)), "*B T H")
    assert (shapes.batch(), shapes["T"], shapes["H"]) == ((2, 3), 4, 5)
    with pytest.raises(ValueError, match=r"g has shape \(2, 3, 6\); it should be \[\*B, T\] with T = 4, as in q"):
        shapes.floats("g", np.zeros((2, 3, 6)), "*B T")
    for shape, pattern in [((3, 4), "*B T"), ((4, 1), "T"), ((), "*B T"), ((4, 2), "T 1")]:
        with pytest.raises(ValueError, match="g has shape"):
            shapes.floats("g", np.zeros(shape), pattern)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_wide_indices_saturate(dtype):
    wide = np.array([3, np.iinfo(dtype).max - 1, 2**31], dtype)
    assert checks.Shapes().indices("slots", wide, "S").tolist() == [3, 2**31 - 1, 2**31 - 1]


def test_negative_indices_stay_negative():
    assert checks.Shapes().indices("slots", np.array([-(2**32), -1]), "S").tolist() == [-(2**31), -1]


def test_static_options():
    assert checks.number("scale", jnp.float32(0.5)) == 0.5
    assert checks.integer("window", np.int64(3)) == 3
    with pytest.raises(TypeError, match="scale is a traced value"):
        jax.jit(lambda x: checks.number("scale", x))(1.0)
    for check, value in [(checks.integer, True), (checks.integer, 1.0), (checks.flag, 1), (checks.number, "1")]:
        with pytest.raises(TypeError, match="option is "):
            check("option", value)
    for check, value in [(checks.integer, 0), (checks.number, np.nan)]:
        with pytest.raises(ValueError, match="option is "):
            check("option", value)
