"""Run the manual's snippets and commands, page by page, with their sweeps shortened."""

import re
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from figure_stubs import stub_sweep_figures  # noqa: F401
from support import MAZE_POMDP, TINY_SETTINGS, format_flags

import pcmeta
from pcmeta.reports import figures
from pcmeta.runner import sweeps
from pcmeta.runner.request import SweepRequest

DOCS = Path(__file__).parents[1] / "docs"
README = DOCS.parent / "README.md"
SMALL_OPTIONS = TINY_SETTINGS | {"steps": 1, "seeds": 1, "agents": "rl2"}


def read_code_blocks(page, language=r"\w+"):
    """Return the language and the text of each code block in `page`."""
    return re.findall(rf"```({language})\n(.*?)```", page.read_text("utf-8"), re.S)


def split_commands(shell):
    return shell.replace("\\\n", "").splitlines()


def extract_words(text):
    return set(re.findall(r"\b[A-Za-z]\w+", text))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to an empty directory, from which the files that a page saves can be imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def run_page(monkeypatch):
    """Return a function that executes a page's Python blocks, and returns their namespace."""
    sweep = pcmeta.sweep

    def run_small_sweep(out=None, **options):
        overrides = {"agents": options["agents"], "seeds": 2} if "own-" in str(out) else {}
        return sweep(out, **options | SMALL_OPTIONS | overrides)

    monkeypatch.setattr(pcmeta, "sweep", run_small_sweep)

    def execute_snippets(name):
        namespace = {}
        for _, snippet in read_code_blocks(DOCS / name, "python"):
            exec(snippet, namespace)
        return namespace

    return execute_snippets


@pytest.fixture
def run_tutorial(run_cli, get_cli_error, capsys):
    """Return a function that runs a tutorial, and checks the output and files that it shows."""

    def run_line(line, expects_error):
        program, *args = shlex.split(line, comments=True)
        if program != "pcmeta":  # .ci/run installs by the README's line
            assert line == "source .venv/bin/activate" or f"\n{line} && " in README.read_text(
                "utf-8"
            )
            return ""
        if args[0] in ("sweep", "tune"):
            args += format_flags(**TINY_SETTINGS, steps=1, seeds=2)
        if args[0] == "tune":
            args += ["--budget", "3"]
        return get_cli_error(*args) if expects_error else run_cli(*args)

    def execute_tutorial(name):
        page, namespace, printed = DOCS / "tutorials" / name, {}, ""
        blocks = read_code_blocks(page)
        for (language, text), (_, next_text) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
            if language == "python" and (file := re.match(r"# (\w+\.py)\n", text)):
                Path(file[1]).write_text(text, "utf-8")
                assert set(re.findall(r"pcmeta\.(\w+)", text)) <= set(pcmeta.__all__)
                sys.path_importer_cache.clear()
            elif language == "python":
                exec(text, namespace)
                printed = capsys.readouterr().out
            elif language == "sh":
                expects_error = next_text.startswith("pcmeta: error:")
                printed = "".join(run_line(line, expects_error) for line in split_commands(text))
            elif language == "csv":
                header = text.partition("\n")[0]
                assert any(path.read_text().startswith(header) for path in Path().glob("*.csv"))
            else:
                assert language == "text" and extract_words(text) <= extract_words(printed), printed
        for filename in re.findall(r"`([\w/]+\.(?:csv|png|html))`", page.read_text("utf-8")):
            assert any(Path().rglob(filename)), filename
        return namespace

    return execute_tutorial


def test_the_tutorial_of_a_new_memory_and_your_own_task(run_tutorial, run_page):
    namespace = run_tutorial("new-memory.md")
    metrics, bayes_value = namespace["played"], namespace["task"].bayes.value
    assert metrics["return"] == pytest.approx(bayes_value, abs=4 * metrics["sem"])
    assert f"{bayes_value:.3f}" in (DOCS / "tutorials" / "new-memory.md").read_text("utf-8")
    tests = namespace["tests"]
    assert len(tests) == 2 and tests.p_value.between(0, 1).all()
    assert tests["first"].str.endswith("gru").all() and tests.second.str.endswith("Leaky").all()

    # your-own-task.md imports the tutorial's files.
    assert run_page("your-own-task.md")["run"].task("coin").bayes.value == bayes_value


def test_the_tutorial_of_a_laboratorys_file(run_tutorial):
    namespace = run_tutorial("lab-file.md")
    for table in ("fit.csv", "networks.csv"):
        assert pcmeta.rank_models(pd.read_csv(table)).model[0] == "q_learning_perseveration"
    fits, truth = namespace["fits"], namespace["truth"]
    assert fits.trials.tolist() == [500] * 6
    assert abs(fits.learning_rate - truth["learning_rate"]).median() < 0.25
    assert fits.inverse_temperature.median() == pytest.approx(truth["inverse_temperature"], abs=2)

    mice, replayed = pd.read_csv("mice.csv"), pd.read_csv("replayed.csv")
    assert replayed.action.fillna(2).tolist() == [
        ["LEFT", "RIGHT", "timeout"].index(side) for side in mice.Side
    ]
    assert replayed.RT_ms.equals(mice.RT_ms)
    page = (DOCS / "tutorials" / "lab-file.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(\w+)` \|", page, re.M)) <= set(replayed.columns)


def test_your_own_agent(run_page):
    (_, example), *_ = read_code_blocks(DOCS / "your-own-agent.md")
    assert set(re.findall(r"pcmeta\.(\w+)", example)) <= set(pcmeta.__all__)
    namespace = run_page("your-own-agent.md")
    assert Path("runs/own-agent/figures/fig3.png").exists()
    tests = namespace["results"].tables["welch"].query("measure == 'd_s' and pair == 'paper'")
    assert len(tests) == 4 and tests.p_value.between(0, 1).all()
    assert namespace["run"].summary().next_reward.count() == 2
    assert 0.3 < pcmeta.evaluate(namespace["task"], namespace["WinStayLoseShift"]())["score"] < 0.9


def test_api(run_page):
    namespace = run_page("api.md")
    (events,) = Path("runs/board").iterdir()
    assert b"oracle/rl2/score" in events.read_bytes()
    assert len(namespace["beliefs"]) == len(namespace["states"]) == 6 * 200


def test_pomdp_files(run_page):
    # The first reward shows where the prize is.
    assert run_page("pomdp-files.md")["task"].bayes.value == pytest.approx(0.5 + 0.95)


def test_replay(run_page):
    assert any(
        "regret" in getattr(value, "columns", ()) for value in run_page("replay.md").values()
    )


def test_fitting(run_page):
    namespace = run_page("fitting.md")
    assert pcmeta.rank_models(namespace["fits"]).model[0] == "q_learning"
    assert namespace["found"].neurons_to_state[0] > 0.5


def test_training(run_page):
    namespace = run_page("training.md")
    assert namespace["grid"].summary().groupby(["value_weight", "entropy_weight"]).ngroups == 4


def test_the_papers_tutorial_and_then_the_other_commands(run_tutorial, monkeypatch, run_cli):
    """Run every `pcmeta` line of the manual, with one small agent on two short tasks."""
    run_sweep, list_figure_jobs, runs = sweeps.run_sweep, figures.list_figure_jobs, {}

    def run_small_sweep(request, *args, **options):
        """Train only the first run and the grid, which later commands read."""
        path = request.output_directory
        if runs and path.name != "grid":
            return next(iter(runs.values()))
        if path not in runs:
            tasks = ["bernoulli"] * (path.name == "sweep") + ["oracle:horizon=3"]
            grid = request.grid_points and list(request.grid_points.values())
            small = SweepRequest.from_options(out=path, tasks=tasks, grid=grid, **SMALL_OPTIONS)
            runs[path] = run_sweep(small)
        return runs[path]

    def write_empty_figure(stem):
        stem.parent.mkdir(exist_ok=True)
        stem.with_suffix(".png").touch()

    def list_empty_figure_jobs(*args):
        """Skip drawing, which is slow and has tests of its own."""
        return [job._replace(draw=write_empty_figure) for job in list_figure_jobs(*args)]

    monkeypatch.setattr(sweeps, "run_sweep", run_small_sweep)
    monkeypatch.setattr(figures, "list_figure_jobs", list_empty_figure_jobs)
    monkeypatch.setattr(figures, "draw_diagnostics", lambda _, stem, __: write_empty_figure(stem))
    run_tutorial("paper.md")

    Path("maze.POMDP").write_text(MAZE_POMDP)
    ((_, toml),) = read_code_blocks(DOCS / "training.md", "toml")
    Path("study.toml").write_text(toml)
    Path("trials.csv").write_text("episode,action,reward\na,0,1\n")
    # The commands of these pages are run on small tasks, by the tests of their packages.
    tested_elsewhere = {
        DOCS / f"{name}.md" for name in ("abstraction", "fitting", "machines", "tuning")
    }
    pages = sorted(set(DOCS.glob("*.md")) - tested_elsewhere, key=lambda p: p.name != "training.md")
    shell = "".join(text for page in pages for _, text in read_code_blocks(page, "sh"))
    lines = [line for line in split_commands(shell) if line.startswith("pcmeta ")]
    assert len(lines) > 12
    for line in lines:
        assert run_cli(*shlex.split(line, comments=True)[1:]), line
    assert all(
        Path(name).exists() for name in ("other.csv", "replayed.csv", "runs/grid/claims.csv")
    )


def test_relative_links_resolve():
    for page in [*DOCS.rglob("*.md"), README]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in read_anchors(target), f"{page.name}: {path}#{anchor}"


def read_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]+\.md)", README.read_text("utf-8")))
    assert linked == {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")}
