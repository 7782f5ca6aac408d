import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float, Int, PRNGKeyArray, TypeCheckError
from shapes import check_shapes

from pcmeta.backend.matmul import sum_outer_products
from pcmeta.errors import check_input


def test_the_package_is_checked():
    assert sum_outer_products(jnp.ones((6, 2)), jnp.ones((6, 3))).shape == (2, 3)
    # The total row counts agree, so only the annotation can raise.
    with pytest.raises(TypeCheckError, match="sum_outer_products"):
        sum_outer_products(jnp.ones((2, 3, 2)), jnp.ones((3, 2, 3)))


def test_a_function_without_array_annotations_is_not_wrapped():
    assert not hasattr(check_input, "__wrapped__")


def test_any_array_type_passes_but_axes_and_dtype_must_match():
    @check_shapes
    def scale_array(x: Float[Array, " n"], scale: Float[Array, ""]) -> Float[Array, " n"]:
        return x

    for x in (np.ones(3), jnp.ones(3), jax.ShapeDtypeStruct((3,), jnp.float32)):
        assert scale_array(x, 2) is scale_array(x, scale=0.5) is x
    assert jax.eval_shape(scale_array, np.ones(3), 1.0).shape == (3,)
    for invalid in (np.ones((3, 1)), np.ones(3, int), 1.0):
        with pytest.raises(TypeCheckError):
            scale_array(invalid, 1.0)


def test_results_must_match_the_axes_of_the_arguments():
    @check_shapes
    def split_array(x: Float[Array, " n"], at: int) -> tuple[int, list[Float[Array, " n"]]] | None:
        return (at, [x[:at]]) if at else None

    assert split_array(np.ones(3), 0) is None
    assert split_array(np.ones(3), 3)[0] == 3
    with pytest.raises(TypeCheckError, match="return does not match"):
        split_array(np.ones(3), 2)


def test_a_union_takes_any_of_its_members():
    @check_shapes
    def sample_counts(key: PRNGKeyArray, counts: Int[Array, " n"] | int | None = None) -> None:
        pass

    key = jax.random.key(0)
    for counts in (None, 3, np.arange(3)):
        sample_counts(key, counts)
    for invalid in ((jax.random.split(key),), (key, np.ones(3))):
        with pytest.raises(TypeCheckError):
            sample_counts(*invalid)


def test_fields_may_be_stacked():
    @check_shapes
    @dataclasses.dataclass
    class Record:
        mean: Float[Array, " size"]

    assert Record(np.ones((4, 3))).mean.shape == (4, 3)
