import inspect
import re

import pytest

import pcmeta


def test_the_exports_are_listed_and_load():
    assert dir(pcmeta) == sorted(pcmeta.__all__)
    assert {"PcmetaError", "POMDP", "sweep"} <= set(pcmeta.__all__)
    assert all(getattr(pcmeta, name).__name__ == name for name in pcmeta.__all__)
    assert isinstance(pcmeta.__version__, str)
    assert not hasattr(pcmeta, "nothing")


def get_parameter_names(export):
    if inspect.isclass(export) and issubclass(export, Exception):
        return []
    return list(inspect.signature(export).parameters)


@pytest.mark.parametrize("name", pcmeta.__all__)
def test_a_docstring_gives_the_arguments_and_the_result(name):
    export = getattr(pcmeta, name)
    text = inspect.cleandoc(export.__doc__ or "")
    assert text
    # An entry of a section such as Args or Attributes: "    name: ..." or "    **options: ...".
    described = re.findall(r"^ +\*{0,2}(\w+):", text, re.MULTILINE)
    assert [argument for argument in get_parameter_names(export) if argument not in described] == []
    if inspect.isfunction(export) and inspect.signature(export).return_annotation is not None:
        assert "Returns:" in text.splitlines()
