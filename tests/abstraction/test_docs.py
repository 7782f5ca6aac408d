import re
from pathlib import Path

import pytest

from pcmeta.abstraction.config import DEFAULT_LEARNING_CONFIG

PAGE = Path(__file__).parents[2] / "docs" / "abstraction.md"


@pytest.mark.usefixtures("enable_optimizations")
def test_documented_snippets_run_in_order(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(DEFAULT_LEARNING_CONFIG), "steps", 500)
    namespace = {}
    for snippet in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL):
        exec(snippet, namespace)
    assert len(namespace["tasks"]) == 3
    assert "[1, 4, 10, 20, 35, 56, 84, " in capsys.readouterr().out
