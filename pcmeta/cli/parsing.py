"""Parsing of command-line arguments into dataclasses, with one-line error messages.

tyro reports an error only as formatted text. So after a failure, each option is parsed again in
isolation, which identifies the invalid one through tyro's public interface.
"""

import contextlib
import dataclasses
import io
import itertools
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import tyro

from pcmeta.config.suggestions import format_suggestion
from pcmeta.errors import PcmetaError

# One list of values for each use of an option, so that a second use does not replace the first.
RepeatedOption = Annotated[list[list[str]], tyro.conf.UseAppendAction]
TrustCode = Annotated[
    bool,
    tyro.conf.FlagCreatePairsOff,
    tyro.conf.arg(
        help="Import any python: task, agent or cell that a run names, which executes its code. "
        "By default only specs that you have typed are imported.",
        help_behavior_hint="",
    ),
]
_TYRO_MARKERS = (
    tyro.conf.OmitArgPrefixes,
    tyro.conf.DisallowNone,
    tyro.conf.PositionalMetavarFromFieldName,
)
_FLAG_PATTERN = re.compile(r"--(?P<name>[A-Za-z][\w-]*)(=.*)?", re.DOTALL)


class _Parameter(NamedTuple):
    """A dataclass field that becomes an option or a positional argument."""

    name: str
    annotation: Any
    default: Any  # dataclasses.MISSING if it is required

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_positional(self) -> bool:
        return tyro.conf.Positional in typing.get_args(self.annotation)


class _OptionUse(NamedTuple):
    """One occurrence of a flag in the arguments."""

    name: str  # without the leading hyphens, and with underscores
    tokens: list[str]  # the flag, and all arguments up to the next flag


def parse_options[Options](
    options_type: type[Options], args: Sequence[str], program_name: str
) -> Options:
    """Parse command-line arguments, or print the help and exit if they ask for it.

    Args:
        options_type: A dataclass. The fields of nested dataclasses become options with no prefix.
        args: The arguments after the program's name.
        program_name: The command as the user types it, such as `pcmeta sweep`.

    Returns:
        An instance of `options_type`.

    Raises:
        PcmetaError: If an argument is unknown, missing or invalid.
    """
    parameters = {parameter.name: parameter for parameter in _list_parameters(options_type)}
    # This comes first, because tyro would take an unknown flag for a positional argument.
    problem = _find_unknown_option(parameters, args)
    if problem is None:
        try:
            with contextlib.redirect_stderr(io.StringIO()) as tyro_output:
                options, unused_args = _run_tyro(options_type, args, program_name)
        except SystemExit as stop:
            problem = _find_invalid_argument(parameters, args) if stop.code else None
            if problem is None:
                sys.stderr.write(tyro_output.getvalue())
                raise
        else:
            if not unused_args:
                return options
            problem = f"unexpected arguments: {' '.join(unused_args)}"
    raise PcmetaError(f"{problem} (see {program_name} --help)")


def flatten_values(option: RepeatedOption) -> list[str]:
    """Return the values of all uses of a repeated `option`, in order."""
    return list(itertools.chain.from_iterable(option))


def _run_tyro[Options](
    options_type: type[Options], args: Sequence[str], program_name: str | None = None
) -> tuple[Options, list[str]]:
    return tyro.cli(
        options_type, args=args, prog=program_name, config=_TYRO_MARKERS, return_unknown_args=True
    )


def _list_parameters(options_type: Any) -> Iterator[_Parameter]:
    annotations = typing.get_type_hints(options_type, include_extras=True)
    for field in dataclasses.fields(options_type):
        annotation = annotations[field.name]
        if dataclasses.is_dataclass(annotation):
            yield from _list_parameters(annotation)
        else:
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            yield _Parameter(field.name, annotation, default)


def _list_option_uses(args: Sequence[str]) -> list[_OptionUse]:
    uses: list[_OptionUse] = []
    for token in itertools.takewhile(lambda token: token != "--", args):
        if match := _FLAG_PATTERN.fullmatch(token):
            uses.append(_OptionUse(match["name"].replace("-", "_"), [token]))
        elif uses:
            uses[-1].tokens.append(token)
    return uses


def _find_option(parameters: Mapping[str, _Parameter], name: str) -> _Parameter | None:
    """Return the option with the flag `name`, which may be a boolean's negation `no_NAME`."""
    parameter = parameters.get(name) or parameters.get(name.removeprefix("no_"))
    return parameter if parameter and not parameter.is_positional else None


def _find_unknown_option(parameters: Mapping[str, _Parameter], args: Sequence[str]) -> str | None:
    """Return an error message for the first flag in `args` that is not defined, if any."""
    if "--help" in args or "-h" in args:
        return None
    option_names = [name for name, parameter in parameters.items() if not parameter.is_positional]
    for use in _list_option_uses(args):
        is_tyro_flag = use.name.startswith("tyro_")  # these write shell completions
        if not is_tyro_flag and not _find_option(parameters, use.name):
            message = f"unknown option {_format_flag(use.name)}"
            suggestion = format_suggestion(use.name, option_names, _format_flag)
            return f"{message}; {suggestion}" if suggestion else message
    return None


def _find_invalid_argument(parameters: Mapping[str, _Parameter], args: Sequence[str]) -> str | None:
    """Return an error message for an invalid value or the missing arguments, if there are any."""
    positional_count = len(args) - args.count("--")
    given_names = set()
    for use in _list_option_uses(args):
        if (parameter := _find_option(parameters, use.name)) is None:
            return None
        try:
            unused_args = _parse_single_option(parameter, use.tokens)
        except SystemExit:
            return _format_invalid_value(parameter, use)
        positional_count -= len(use.tokens) - len(unused_args)
        given_names.add(parameter.name)
    positional_names = [name for name, parameter in parameters.items() if parameter.is_positional]
    given_names.update(positional_names[:positional_count])
    missing = [
        name.upper() if parameter.is_positional else _format_flag(name)
        for name, parameter in parameters.items()
        if parameter.is_required and name not in given_names
    ]
    return f"missing {' and '.join(missing)}" if missing else None


def _parse_single_option(parameter: _Parameter, tokens: Sequence[str]) -> list[str]:
    """Parse `tokens` silently with `parameter` as the only option, and return the unused ones."""
    definition: Any = (parameter.name, parameter.annotation)
    if not parameter.is_required:
        definition += (dataclasses.field(default_factory=lambda: parameter.default),)
    options_type = dataclasses.make_dataclass("SingleOption", [definition])
    with contextlib.redirect_stderr(io.StringIO()):
        return _run_tyro(options_type, tokens)[1]


def _format_invalid_value(parameter: _Parameter, use: _OptionUse) -> str:
    flag_token, *values = use.tokens
    if "=" in flag_token:
        values.insert(0, flag_token.partition("=")[2])
    flag = _format_flag(parameter.name)
    if not values:
        return f"{flag} needs a value"
    annotation, is_variadic = parameter.annotation, False
    while typing.get_origin(annotation) not in (None, Literal):  # Annotated, Optional, containers
        is_variadic |= typing.get_origin(annotation) in (list, tuple)
        annotation = typing.get_args(annotation)[0]
    text = " ".join(values) if is_variadic else values[0]  # the rest are positional arguments
    return f"{flag} must be {_describe_type(annotation)}, not {text!r}"


def _describe_type(value_type: Any) -> str:
    if typing.get_origin(value_type) is Literal:
        return f"one of {', '.join(map(str, typing.get_args(value_type)))}"
    descriptions = {int: "an integer", float: "a number", bool: "True or False"}
    return descriptions.get(value_type, f"a valid {value_type.__name__}")


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
