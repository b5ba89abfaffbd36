"""Makes a kernel's branches quicker to lower.

`lax.cond` converts its predicate to an integer, and for every conversion from 8 bits or fewer, Mosaic starts ptxas to
ask for its version. A selection between 0 and 1 compiles to the same code, and starts nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params


def call(kernel: Callable[..., Any], *args: Any) -> list[jax.Array]:
    """The leaves of `kernel(*args)`, with a selection wherever it converts a scalar predicate to int32."""
    return jaxpr_as_fun(_selecting(jax.make_jaxpr(lambda: kernel(*args))()))()


def _selecting(value: Any) -> Any:
    """Rewrites a jaxpr, or an equation's parameter that may hold some."""
    if type(value) is tuple:
        return tuple(map(_selecting, value))
    if not isinstance(value, Jaxpr):
        return value

    def rewrite(eqn: Any) -> Any:
        converts = eqn.primitive is lax.convert_element_type_p and eqn.params["new_dtype"] == np.int32
        if converts and eqn.invars[0].aval.dtype == bool and not eqn.invars[0].aval.shape:
            cases = [Literal(np.int32(n), eqn.outvars[0].aval) for n in (0, 1)]
            return eqn.replace(primitive=lax.select_n_p, invars=[*eqn.invars, *cases], params={})
        if any(jaxprs_in_params(eqn.params)):
            return eqn.replace(params={name: _selecting(x) for name, x in eqn.params.items()})
        return eqn

    return value.replace(eqns=list(map(rewrite, value.eqns)))
