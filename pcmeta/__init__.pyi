# The exports, for type checkers and for lazy_loader, which reads only relative imports.
from .errors import PcmetaError as PcmetaError

__version__: str
from .bayes.gittins import GittinsAgent as GittinsAgent
from .choices.fitting.fit import fit as fit
from .choices.fitting.model import Model as Model
from .choices.fitting.ranking import rank_models as rank_models
from .choices.fitting.simulation import simulate as simulate
from .choices.neural_activity import compare_neurons as compare_neurons
from .choices.replay import replay as replay
from .config.agents import make_agent as make_agent
from .controllers.extraction import extract_machine as extract_machine
from .evaluation.generalization import evaluate_run as evaluate_run
from .evaluation.returns import evaluate as evaluate
from .evaluation.states import collect_states as collect_states
from .plotting.curves import draw_curves as draw_curves
from .plotting.diagnostics import draw_diagnostics as draw_diagnostics
from .plotting.settings import draw_settings as draw_settings
from .pomdp.model import POMDP as POMDP
from .protocols import View as View
from .reports.figures import make_figures as make_figures
from .reports.machines import make_machines as make_machines
from .runner.sweeps import preset_settings as preset_settings
from .runner.sweeps import sweep as sweep
from .runner.tuning.api import tune as tune
from .similarity.agent_comparison import compare_states as compare_states
from .similarity.convergence import steps_to as steps_to
from .similarity.run_comparison import compare_run as compare_run
from .storage.grids import Grid as Grid
from .storage.runs import Run as Run
from .tasks import make_task as make_task
from .tasks.custom import custom_task as custom_task
from .tasks.finite import pomdp_task as pomdp_task
from .tasks.solutions import solve as solve
