"""What other packages ask of a specification, its variant and its symmetry, and of a product."""

import dataclasses
import inspect
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import expfam_jax as ef
from expfam_jax.core.spec import FamilySpec, find_specs
from expfam_jax.distributions import product


def test_every_argument_of_family_is_a_field_and_is_documented():
    names = inspect.signature(ef.Family).parameters.keys()
    fields = dataclasses.fields(FamilySpec)
    assert names == {field.name for field in fields} - {
        "variant",
        "is_scale_mixture",
        "is_internal",
    }
    assert [name for name in names if f"    {name}: " not in ef.Family.__doc__] == []


def test_every_exported_family_is_pickled_by_name():
    families = [value for value in vars(ef).values() if isinstance(value, ef.Family)]
    for family in families:
        assert find_specs(family.spec.name)[0] is family.spec
        assert len(pickle.dumps(family.spec)) < 200


def test_variants_lead_back_to_the_plain_family():
    truncated = ef.LogNormal.truncated(1.0, np.e)
    assert truncated.spec.untruncated_spec is ef.LogNormal.spec
    assert truncated.spec.untransformed_spec is ef.Normal.spec.truncation
    assert_allclose(truncated._bound.base_family.get_truncation_bounds(), [0, 1], atol=1e-15)

    family = truncated.transformed(jnp.negative, jnp.negative)
    assert family.spec.is_truncated and family.spec.is_transformed
    assert family.spec.untruncated_spec is family.spec
    assert family.spec.root_spec is ef.Normal.spec
    assert [f.spec for f in family._bound.list_transformed_families()] == [
        truncated.spec,
        family.spec,
    ]
    assert ef.Normal._bound.list_transformed_families() == []


@pytest.mark.parametrize(
    ("family", "names", "center"),
    [
        (ef.Gamma, set(), ""),
        (ef.Normal, {"loc", "scale"}, "loc"),
        (ef.Weibull, {"scale"}, ""),
        (ef.VonMises, {"loc"}, ""),
        (ef.MultivariateNormal, {"loc", "covariance_matrix"}, "loc"),
        (ef.NormalInverseGamma, {"loc", "rate"}, ""),
    ],
)
def test_symmetry_names_the_parameters_that_it_standardizes(family, names, center):
    assert (family.spec.symmetry.parameter_names, family.spec.symmetry.center) == (names, center)


def test_symmetry_arguments_are_checked():
    with pytest.raises(TypeError, match="scale"):
        ef.symmetry.LocationScale("loc")
    with pytest.raises(TypeError, match="symmetry must be"):
        ef.Family(jnp.exp, lambda x: x, symmetry="scale")
    with pytest.raises(ValueError, match="needs named parameters"):
        ef.Family(jnp.exp, lambda x: x, symmetry=ef.symmetry.Reflection())


@pytest.mark.parametrize(
    ("family", "name"),
    [(ef.Poisson, "rate"), (ef.product(a=ef.Normal, b=ef.Poisson), "b_rate")],
    ids=["plain", "product"],
)
def test_factors_and_parameters_are_split_and_joined_again(family, name):
    factors = product.get_factors(family)
    assert repr(product.join_factors(product.get_factor_labels(family), factors)) == repr(family)
    parts = product.split_parameters(family, {name: 2.0})
    assert parts[-1] == {"rate": 2.0}
    assert product.merge_parameters(family, parts) == {name: 2.0}
    assert len(product.split_columns(family, np.ones((3, 2)))) == len(factors)
