"""Runs the library under both strict promotion modes, and the tests' own arithmetic under the default ones.

The modes are switched on wherever a program that had set them would carry them into the library's work:

- in every public function and method, and in each step of an iterator that one returns;
- in every derivative and `vmap` rule that the library gives to JAX, which may run long after the function returned;
- while JAX differentiates, batches, transposes or lowers a jaxpr, kernels included. The tests' arithmetic has been
  traced by then, so it does not notice.

None of this knows where the library switches them off, so a place that it forgets fails the tests that reach it.
"""

import contextlib
import functools
import inspect
import sys

import jax
from jax._src import core
from jax._src.interpreters import ad, mlir

import jaxkern
from jaxkern import qwen

RULES = {jax.custom_jvp: "defjvp", jax.custom_vjp: "defvjp", jax.custom_batching.custom_vmap: "def_vmap"}
LATER = (core, "eval_jaxpr"), (ad, "backward_pass3"), (mlir, "lower_jaxpr_to_module")


@contextlib.contextmanager
def modes():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def strictly(f):
    @functools.wraps(f)
    def call(*args, **kwargs):
        with modes():
            result = f(*args, **kwargs)
        return _stepwise(result) if inspect.isgenerator(result) else result

    return call


def _stepwise(generator):
    end = object()
    with contextlib.closing(generator):
        while (item := strictly(next)(generator, end)) is not end:
            yield item


def _is_ours(f):
    return (getattr(f, "__module__", None) or "").startswith("jaxkern")


def _strict_rules(define):
    @functools.wraps(define)
    def call(self, *rules, **options):
        return define(self, *(strictly(rule) if _is_ours(rule) else rule for rule in rules), **options)

    return call


def _strict_methods(cls):
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name != "__getitem__":
            continue
        if isinstance(member, classmethod | staticmethod):
            setattr(cls, name, type(member)(strictly(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, strictly(member))


def install():
    for owner, name in LATER:
        setattr(owner, name, strictly(getattr(owner, name)))
    for cls, name in RULES.items():
        setattr(cls, name, _strict_rules(getattr(cls, name)))
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxkern.")]
    for value in {id(x): x for module in modules for x in vars(module).values()}.values():  # Defined on import.
        if isinstance(value, jax.custom_jvp) and _is_ours(value):
            value.defjvp(value.jvp, symbolic_zeros=value.symbolic_zeros)
        elif isinstance(value, jax.custom_vjp) and _is_ours(value):
            value.fwd, value.bwd = strictly(value.fwd), strictly(value.bwd)
    for package in (jaxkern, qwen):
        for name in package.__all__:
            if inspect.isclass(value := getattr(package, name)):
                _strict_methods(value)
            elif inspect.isfunction(value) and name != "explain":  # That one runs the test's own function.
                setattr(package, name, strictly(value))
                setattr(sys.modules[value.__module__], name, getattr(package, name))  # Where pickle looks.
