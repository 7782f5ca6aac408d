"""The typechecker that jaxtyping's import hook puts on every function of pcmeta under pytest.

It checks the axes and dtypes of jaxtyping's array annotations, alone or within a union, tuple, list
or dictionary. An axis has one size throughout a call, result included. The array type does not
matter: NumPy and JAX arrays, tracers, `ShapeDtypeStruct`s and Python numbers all pass.

Other annotations, values that are not arrays, `*args` and `**kwargs` pass. So do the fields of
classes, which are stacked over seeds and filled with placeholders by tree maps.
"""

import annotationlib
import functools
import inspect
from typing import Any, Union, get_args, get_origin

import jaxtyping
import numpy as np
from jaxtyping import AbstractArray, Float, TypeCheckError, jaxtyped


def patch_import_hook():
    """Make the hook decorate pcmeta with `check_shapes` alone.

    It writes `@jaxtyping.jaxtyped(typechecker=...)` over each definition. That wraps every
    function, and checks each call's arguments twice, which makes the planners 2 to 4 times slower.
    """

    def decorate_definition(definition, **options):
        is_ours = definition.__module__.partition(".")[0] == "pcmeta"
        return check_shapes(definition) if is_ours else jaxtyped(definition, **options)

    def patched_jaxtyped(*args, **options):
        return (
            jaxtyped(*args, **options)
            if args
            else functools.partial(decorate_definition, **options)
        )

    jaxtyping.jaxtyped = patched_jaxtyped


def check_shapes(function):
    """Wrap `function`, to raise TypeCheckError if an array does not match its annotation."""
    hints = _get_array_hints(function) if inspect.isfunction(function) else {}
    if not hints:
        return function
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    checked_signatures = set()  # most calls repeat the shapes of an earlier one

    def check_values(values):
        signature = (*values, *map(_get_signature, values.values()))
        if signature not in checked_signatures:
            with jaxtyped("context"):
                for name, value in values.items():
                    _check_value(function, name, value, hints[name], values)
            checked_signatures.add(signature)

    @functools.wraps(function)
    def checked_function(*args, **kwargs):
        __tracebackhide__ = True
        bound = dict(zip(positional, args, strict=False), **kwargs)
        arguments = {name: bound[name] for name in hints if name in bound}
        check_values(arguments)
        result = function(*args, **kwargs)
        if "return" in hints:
            check_values(arguments | {"return": result})
        return result

    return checked_function


def _get_array_hints(function):
    hints = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    return {name: hint for name, hint in hints.items() if _has_array(hint)}


def _get_signature(value):
    """Return the dtypes, shapes and container types of `value`, as a hashable tuple."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value.dtype, value.shape
    if isinstance(value, dict):
        return dict, *map(_get_signature, value.values())
    if isinstance(value, (tuple, list)):
        return type(value), *map(_get_signature, value)
    return type(value)


def _check_value(function, name, value, hint, values):
    if not _matches_hint(value, hint):
        call = "".join(f"\n    {each}: {_get_signature(values[each])}" for each in values)
        location = f"{function.__module__}.{function.__qualname__}"
        raise TypeCheckError(f"in {location}, {name} does not match {hint}:{call}")


def _is_array(hint):
    return isinstance(hint, type) and issubclass(hint, AbstractArray)


def _has_array(hint):
    return _is_array(hint) or any(map(_has_array, get_args(hint)))


def _matches_hint(value, hint):
    if _is_array(hint):
        return _matches_array(value, hint)
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Union:
        return _matches_union(value, parts)
    if origin not in (tuple, list, dict) or not isinstance(value, origin):
        return True
    if origin is dict:
        return all(_matches_hint(item, parts[1]) for item in value.values())
    if origin is list or parts[-1] is Ellipsis:
        return all(_matches_hint(item, parts[0]) for item in value)
    return len(value) == len(parts) and all(map(_matches_hint, value, parts, strict=True))


def _matches_union(value, options):
    classes = [option for option in options if isinstance(option, type) and not _is_array(option)]
    if any(cls in type(value).__mro__ for cls in classes):
        return True
    shaped = [option for option in options if _has_array(option)]
    return not shaped or any(_matches_hint(value, option) for option in shaped)


def _matches_array(value, hint):
    if isinstance(value, bool | int | float):
        # As in Python, an int is accepted for a float.
        value = np.asarray(value, float if hint.dtype is Float else None)
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return True
    return isinstance(value, _make_generic_annotation(hint.dtype, hint.dim_str))


@functools.cache
def _make_generic_annotation(dtype, axes):
    return dtype[Any, axes]
