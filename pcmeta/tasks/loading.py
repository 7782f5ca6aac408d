"""Loading of the tasks that `gymnax:`, `python:` and other libraries' specs name.

A *factory* is a class or a function that returns a task, an environment, or a pair of an
environment and its parameters. A spec's options are passed to the factory or set in the parameters.
"""

import ast
import contextlib
import dataclasses
import difflib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnax
import jax
import numpy as np

from pcmeta.config.specs import REPETITION_OPTIONS, TASK_FAMILIES, TaskSpec
from pcmeta.config.suggestions import format_unknown_name
from pcmeta.errors import PcmetaError, check_input, wrap_user_errors
from pcmeta.tasks.custom import custom_task
from pcmeta.tasks.parameters import get_default_params, get_fields, replace_fields
from pcmeta.tasks.repeated import repeat_task
from pcmeta.tasks.task import OriginalEnv, Task

_Factory = Callable[..., Any]


class _FactoryKeywords(NamedTuple):
    """The keyword arguments that a factory accepts."""

    defaults: dict[str, Any]  # of its named parameters
    has_kwargs: bool


_NO_KEYWORDS = _FactoryKeywords({}, has_kwargs=False)


@jax.enable_x64(False)
def load_gymnax_task(spec: TaskSpec) -> Task:
    """Construct the task of `spec`, which names an environment in gymnax's registry."""
    _check_registered("gymnax", spec.source, gymnax.registered_envs)
    keywords = _NO_KEYWORDS
    if spec.env_options:
        with wrap_user_errors(f"could not load {spec.name}"):
            env, _ = gymnax.make(spec.source)
            keywords = _inspect_keywords(type(env))
    return _load_task(spec, functools.partial(gymnax.make, spec.source), keywords)


@jax.enable_x64(False)
def load_suite_task(spec: TaskSpec) -> Task:
    """Construct the task of `spec`, which names an environment of an optional library."""
    library = spec.family.partition(":")[0]
    check_input(
        importlib.util.find_spec(library),
        f"{spec.name} needs the package {library}; run pip install 'pcmeta[{library}]'",
    )
    with wrap_user_errors(f"could not import {library}"):
        suite = importlib.import_module(f"pcmeta.envs.suites.{library}")
    _check_registered(library, spec.source, suite.list_names())
    factory = functools.partial(suite.make_env, spec.source)
    return _load_task(spec, factory, _inspect_keywords(factory))


@jax.enable_x64(False)
def load_python_task(spec: TaskSpec) -> Task:
    """Import the factory, or the result of one, that `spec` names, and construct its task."""
    with wrap_user_errors(f"could not load {spec.name}"):
        imported = pkgutil.resolve_name(spec.source)
    if callable(imported):
        return _load_task(spec, imported, _inspect_keywords(imported))
    return _load_task(spec, lambda: imported, _NO_KEYWORDS)


def _check_registered(library: str, name: str, registered_names: Sequence[str]) -> None:
    if name not in registered_names:
        close_names = difflib.get_close_matches(name, registered_names, cutoff=0.4)
        hint = f"; the nearest names are {', '.join(close_names)}" if close_names else ""
        raise PcmetaError(f"{library} has no environment {name!r}{hint}")


def _load_task(spec: TaskSpec, factory: _Factory, keywords: _FactoryKeywords) -> Task:
    """Call `factory`, which accepts `keywords`, and apply the remaining options of `spec`."""
    defaults = keywords.defaults | dict.fromkeys(_select_kwargs(spec, factory, keywords))
    result = _call_factory(spec, factory, defaults)
    if isinstance(result, Task):
        own_names = list(defaults)
        _check_option_names(spec, [*own_names, *REPETITION_OPTIONS])
        check_input(
            not spec.given_options,
            f"{spec.source} is a task already, so it takes no options; "
            f"remove {', '.join(spec.given_options)}",
        )
        task = result
    else:
        env, params = _unpack_environment(result)
        fields = get_fields(params)
        own_names = [*TASK_FAMILIES[spec.family].options, *defaults, *fields]
        _check_option_names(spec, [*own_names, *REPETITION_OPTIONS])
        if overrides := _parse_options(spec, fields):
            params = replace_fields(params, **overrides)
        options = spec.options | {
            "bootstrap": spec.options["bootstrap"] == "true",
            "max_steps_in_episode": overrides.get("max_steps_in_episode"),
        }
        task = custom_task(env, params, **options, name=spec.name)
    identity = f"{spec.source}={task.identity}"
    task = dataclasses.replace(task, name=spec.name, family=spec.family, identity=identity)
    return task if "episode_count" in own_names else repeat_task(task, _parse_episode_count(spec))


def _parse_episode_count(spec: TaskSpec) -> int:
    text = spec.env_options.get("episode_count", "1")
    return REPETITION_OPTIONS["episode_count"].parse_value(f"{spec.name}: episode_count", text)


def _call_factory(spec: TaskSpec, factory: _Factory, defaults: dict[str, Any]) -> Any:
    """Call `factory` with those options of `spec` that are keys of `defaults`."""
    with wrap_user_errors(f"could not load {spec.name}"):
        return factory(**_parse_options(spec, defaults))


def _select_kwargs(spec: TaskSpec, factory: _Factory, keywords: _FactoryKeywords) -> list[str]:
    """Return the options for `**kwargs`: those that are neither named arguments nor parameters."""
    named = keywords.defaults.keys() | REPETITION_OPTIONS.keys()
    unnamed = [key for key in spec.env_options if key not in named]
    if not (keywords.has_kwargs and unnamed):
        return []
    try:
        result = _call_factory(spec, factory, keywords.defaults)
    except PcmetaError:  # `factory` requires some of them
        return unnamed
    fields = {} if isinstance(result, Task) else get_fields(_unpack_environment(result).params)
    return [key for key in unnamed if key not in fields]


def _unpack_environment(result: Any) -> OriginalEnv:
    """Return the environment and its parameters, given the environment or both."""
    env, params = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
    return OriginalEnv(env, get_default_params(env) if params is None else params)


def _inspect_keywords(factory: _Factory) -> _FactoryKeywords:
    parameters = inspect.signature(factory).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    has_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return _FactoryKeywords(defaults, has_kwargs)


def _check_option_names(spec: TaskSpec, valid_names: list[str]) -> None:
    for name in spec.env_options:
        if name not in valid_names:
            message = format_unknown_name("option", name, dict.fromkeys(valid_names))
            raise PcmetaError(f"{spec.name}: {message}")


def _parse_options(spec: TaskSpec, defaults: dict[str, Any]) -> dict[str, Any]:
    """Parse those environment options of `spec` that are keys of `defaults`."""
    return {
        name: _parse_option(f"{spec.name}: {name}", text, defaults[name])
        for name, text in spec.env_options.items()
        if name in defaults
    }


def _parse_option(name: str, text: str, default: Any) -> Any:
    """Parse `text` as a Python literal or else as a string, and match the type of `default`."""
    if isinstance(default, str):
        return text
    value: Any = {"true": True, "false": False}.get(text.lower(), text)
    with contextlib.suppress(ValueError, SyntaxError):
        value = ast.literal_eval(text)
    if isinstance(default, bool):
        # Without this check, a string such as "no" would be truthy.
        check_input(value in (True, False), f"{name} must be true or false, not {text!r}")
        return bool(value)
    if isinstance(default, int | float):
        check_input(isinstance(value, int | float), f"{name} must be a number, not {text!r}")
        return float(value) if isinstance(default, float) else value
    return np.asarray(value) if isinstance(default, np.ndarray | jax.Array) else value
