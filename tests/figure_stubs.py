"""Fixtures that skip rendering, which takes longer than a tiny sweep's training."""

import pytest

_FIGURE_MODULES = (
    *("checkpoint_measures", "curves", "diagnostics", "dissimilarity", "learning_overview"),
    *("settings", "state_mappings"),
)


@pytest.fixture(autouse=True)
def stub_sweep_figures(monkeypatch):
    """Make sweeps write an empty curves.png, in all tests of a module that imports this fixture.

    Sweeps in module-scoped fixtures still draw.
    """

    def write_empty_figure(curves, stem, note):
        stem.with_suffix(".png").touch()

    monkeypatch.setattr("pcmeta.runner.writing.draw_curves", write_empty_figure)
    monkeypatch.setattr("pcmeta.runner.writing.draw_diagnostics", lambda *args: None)


@pytest.fixture
def saved_figures(monkeypatch):
    """Collect the figures that would be saved, and write no files."""
    figures = []
    for module in _FIGURE_MODULES:
        target = f"pcmeta.plotting.{module}.save_figure"
        monkeypatch.setattr(target, lambda figure, stem: figures.append(figure))
    return figures
