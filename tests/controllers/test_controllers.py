import functools
import itertools
import math
from fractions import Fraction

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pygraphviz
import pytest
from scipy.special import beta

from pcmeta.controllers.bayes_states import compute_minimality, compute_sufficiency
from pcmeta.controllers.controller import NO_EDGE, START_NODE, Controller
from pcmeta.controllers.demonstrations import Demonstrations
from pcmeta.controllers.extraction import ControllerExtractor, extract_machine
from pcmeta.controllers.merging import ControllerGraph, merge_states
from pcmeta.controllers.pruning import compute_agreement, minimize_graph, prune_graph
from pcmeta.controllers.signals import SignalAlphabet
from pcmeta.controllers.tabular_model import build_hidden_state_model
from pcmeta.errors import PcmetaError
from pcmeta.tasks import make_task
from pcmeta.tasks.task import SpaceLabels

HORIZON = 9
GAMMA = 0.95
# A minimal controller for the Bernoulli bandit, numbered breadth first. Edges are by reward.
PLANTED_ACTIONS = np.array([0, 1, 0, 1, 0])
PLANTED_EDGES = np.array([[1, 2], [3, 1], [4, 2], [2, 1], [3, 2]])


class PlantedAgent:
    """The planted controller, with a state that nonlinearly mixes its node and a reward trace."""

    rotation = np.float32(np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6))).Q)

    def _encode_state(self, node, trace):
        return jnp.tanh(self.rotation @ jnp.append(jax.nn.one_hot(node, 5), trace))

    def _decode_state(self, state):
        unmixed = self.rotation.T @ jnp.arctanh(state)
        return unmixed[:5].argmax(), unmixed[5]

    def initial_state(self, observation):
        return self._encode_state(0, 0.0)

    def update(self, state, experience):
        node, trace = self._decode_state(state)
        next_node = jnp.asarray(PLANTED_EDGES)[node, jnp.int32(experience.reward)]
        return self._encode_state(next_node, trace / 2 + experience.reward)

    def policy(self, state):
        node, _ = self._decode_state(state)
        return distrax.Categorical(logits=jax.nn.one_hot(jnp.asarray(PLANTED_ACTIONS)[node], 2))


# `counts` is (failures of arm 0, successes of arm 0, failures of arm 1, successes of arm 1).
def add_outcome(counts, arm, reward):
    return tuple(count + (index == 2 * arm + reward) for index, count in enumerate(counts))


def compute_outcome_probability(counts, arm, reward):
    """Return the exact posterior predictive probability under a uniform prior."""
    return Fraction(counts[2 * arm + reward] + 1, counts[2 * arm] + counts[2 * arm + 1] + 2)


@functools.cache
def compute_action_values(counts):
    if sum(counts) == HORIZON:
        return 0, 0
    return tuple(
        sum(
            compute_outcome_probability(counts, arm, reward)
            * (reward + GAMMA * max(compute_action_values(add_outcome(counts, arm, reward))))
            for reward in (0, 1)
        )
        for arm in (0, 1)
    )


@pytest.fixture(scope="module")
def bandit_extractor():
    return ControllerExtractor(make_task(f"bernoulli:horizon={HORIZON}"), 32, 0.01)


@pytest.fixture(scope="module")
def planted_machine(bandit_extractor):
    return bandit_extractor.extract_machine(PlantedAgent(), 0)


def test_extraction_recovers_planted_controller(planted_machine):
    assert planted_machine.controller.actions.tolist() == PLANTED_ACTIONS.tolist()
    assert planted_machine.controller.edges.tolist() == [*PLANTED_EDGES.tolist(), [0, NO_EDGE]]
    assert planted_machine.agreement == pytest.approx(1)


def test_exact_value_matches_sum_over_histories(planted_machine):
    expected = 0
    for rewards in itertools.product((0, 1), repeat=HORIZON):
        node, counts = 0, np.ones((2, 2))
        for reward in rewards:
            counts[PLANTED_ACTIONS[node], reward] += 1
            node = PLANTED_EDGES[node, reward]
        expected += beta(*counts.T).prod() * (rewards @ GAMMA ** np.arange(HORIZON))
    assert planted_machine.exact
    assert planted_machine.value == pytest.approx(expected, rel=1e-12)


def test_divergence_is_most_probable_first_suboptimal_action(planted_machine):
    def enumerate_divergences(node, counts, probability):
        step = sum(counts)
        if step == HORIZON:
            return
        values, arm = compute_action_values(counts), PLANTED_ACTIONS[node]
        if values[arm] < max(values) - 1e-9:
            yield probability, GAMMA**step * (max(values) - values[arm]), step, arm
            return
        for reward in (0, 1):
            yield from enumerate_divergences(
                PLANTED_EDGES[node, reward],
                add_outcome(counts, int(arm), reward),
                probability * compute_outcome_probability(counts, arm, reward),
            )

    probability, cost, step, arm = max(enumerate_divergences(0, (0, 0, 0, 0), 1.0))
    divergence = planted_machine.parting
    assert planted_machine.equivalent is False
    assert (divergence.probability, divergence.cost) == pytest.approx((probability, cost))
    assert (divergence.history.count("→"), divergence.action) == (step, f"a={arm}")
    assert divergence.optimal_action == f"a={1 - arm}"


def test_sizes_are_ranked_by_matched_steps_if_agreement_is_near_zero():
    task = make_task("reversal:horizon=300")
    machine = ControllerExtractor(task, max_nodes=4, tolerance=0.01).bayes_machine
    assert machine.agreement < 0.01
    assert machine.controller.node_count > 1 and machine.score > 0.8  # One node scores 0.


def test_matching_low_agreement_bayes_machine_is_not_equivalence(bandit_extractor):
    extractor = ControllerExtractor(bandit_extractor.task, max_nodes=1, tolerance=0.01)
    machine = extractor.extract_machine(PlantedAgent(), 0)
    assert machine.value == pytest.approx(extractor.bayes_machine.value)
    assert machine.equivalent is False


def test_bayes_machine_with_swapped_arms_is_equivalent():
    extractor = ControllerExtractor(make_task("bernoulli:horizon=5"), 32, 0)
    bayes = extractor.bayes_machine.controller
    swapped = extractor.extract_machine(bayes.replace(actions=1 - bayes.actions), 0)
    assert swapped.controller.actions[0] != bayes.actions[0]
    assert swapped.equivalent and swapped.parting is None


def test_belief_mdp_classes_match_exact_arithmetic(bandit_extractor):
    class_indices = {}

    @functools.cache
    def compute_class(counts):
        """Return an index that is equal for exactly the bisimilar `counts`."""
        if sum(counts) == HORIZON:
            return -1
        signature = []
        for arm in (0, 1):
            mean = compute_outcome_probability(counts, arm, 1)
            failure, success = (compute_class(add_outcome(counts, arm, r)) for r in (0, 1))
            distribution = frozenset({(failure, 1 - mean), (success, mean)})
            signature.append((mean, distribution if failure != success else failure))
        return class_indices.setdefault(tuple(signature), len(class_indices))

    compute_class((0, 0, 0, 0))
    belief_mdp = bandit_extractor.belief_mdp
    assert belief_mdp.belief_count == math.comb(HORIZON + 3, 4) > len(class_indices)
    assert belief_mdp.classes.max() + 1 == len(class_indices)


def test_belief_mdp_tracks_episodes_and_predicts_rewards(bandit_extractor):
    belief_mdp = bandit_extractor.belief_mdp
    # One episode in each column: a success of arm 0 and a failure of arm 1; two failures of arm 0;
    # and an unknown signal.
    actions = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0]])
    signals = np.array([[0, 0, 0], [1, 0, 2], [0, 0, 0]])
    *possible, impossible = belief_mdp.track_beliefs(actions, signals)[2]
    rewards = belief_mdp.predict_rewards(np.array([0, 1, 1]))[possible]
    assert rewards == pytest.approx(np.array([[2 / 3, 1 / 3, 1 / 3], [1 / 4, 1 / 2, 1 / 2]]))
    assert impossible == -1


def test_belief_limit_truncates_mdp_and_disables_exact_values(bandit_extractor, monkeypatch):
    monkeypatch.setattr("pcmeta.controllers.belief_mdp.MAX_BELIEF_COUNT", 35)
    extractor = ControllerExtractor(bandit_extractor.task, 2, 0.01)
    assert (extractor.belief_mdp.belief_count, extractor.belief_mdp.step_count) == (35, 4)
    assert extractor.model is None


def test_tmaze_bayes_machine_has_four_nodes_and_optimal_value():
    machine = ControllerExtractor(make_task("tmaze:length=3,horizon=8"), 32, 0.01).bayes_machine
    assert sorted(machine.controller.format_node_labels()) == ["down", "right", "right", "up"]
    assert machine.exact and machine.value == pytest.approx(4 * 0.99**4, rel=1e-12)


@pytest.mark.parametrize("spec", ["tiger:horizon=6,stay=0.9", "two_step:horizon=6,switch=0.2"])
def test_exact_value_matches_monte_carlo_with_missing_edges_and_signals(spec):
    task = make_task(spec)
    model = build_hidden_state_model(task)
    signals = SignalAlphabet(model.signals.rewards[:-1], model.signals.observations[:-1])
    edges = (np.arange(4)[:, None] + np.arange(signals.size) ** 2) % 3
    edges[2, 1] = edges[START_NODE] = NO_EDGE
    controller = Controller(np.array([0, 0, 1]), edges, signals, task.actions.count)

    @jax.jit
    def sample_rewards(agent):
        return task.play(agent, jax.random.key(0), 40_000)[0].steps.reward

    returns = task.gamma ** np.arange(6) @ np.asarray(sample_rewards(controller.pad_to_size(5, 8)))
    standard_error = returns.std() / math.sqrt(len(returns))
    value = model.evaluate_controller(controller, task.horizon, task.gamma)
    assert value == pytest.approx(returns.mean(), abs=4 * standard_error)
    open_loop = controller.replace(edges=np.zeros_like(edges))
    open_loop_value = model.evaluate_controller(open_loop, task.horizon, task.gamma)
    assert open_loop_value != pytest.approx(returns.mean(), abs=8 * standard_error)


def test_pruning_removes_nodes_that_fit_one_outlier():
    # The action is the parity of the signals so far, except at the last step of one episode.
    signals = np.array(list(itertools.product((0, 1), repeat=6))).T
    actions = signals.cumsum(0) % 2
    actions[-1, 21] ^= 1
    episodes = Demonstrations.from_episodes(signals, np.eye(2, dtype=bool)[actions], np.full(64, 6))
    exact_graph = merge_states(episodes, 2, 64, tolerance=0)
    assert exact_graph.node_count > 2 and compute_agreement(exact_graph, episodes) == 1
    assert merge_states(episodes, 2, 64, tolerance=0.1).node_count == 2
    agreement_by_size = {
        graph.node_count: compute_agreement(graph, episodes)
        for graph in prune_graph(exact_graph, episodes)
    }
    assert (agreement_by_size[2], agreement_by_size[1]) == (63 / 64, 1 / 64)


def test_minimization_merges_equivalent_nodes():
    edges = np.array([[1, 3], [2, 2], [1, 2], [3, 3], [0, 0]])
    graph = minimize_graph(ControllerGraph(np.array([0, 1, 1, 0]), edges))
    assert graph.actions.tolist() == [0, 1, 0]
    assert graph.edges.tolist() == [[1, 2], [1, 1], [2, 2], [0, 0]]


def test_sufficiency_detects_coarse_states_and_minimality_redundant_ones():
    rng = np.random.default_rng(0)
    classes, episodes = np.arange(2000) % 4, np.arange(2000)
    jitter, noise = 1e-4 * rng.normal(size=(2000, 1)), rng.normal(size=(2000, 1))
    exact, coarse = classes[:, None] + jitter, classes[:, None] // 2 + jitter
    redundant = np.hstack([exact, noise * 1.25**0.5])  # The noise doubles the variance.
    assert compute_sufficiency(exact, classes, episodes) == 1
    assert round(compute_minimality(exact, classes), 6) == 1
    assert compute_sufficiency(coarse, classes, episodes) == pytest.approx(0.5, abs=0.1)
    assert compute_sufficiency(redundant, classes, episodes) > 0.99
    assert compute_minimality(redundant, classes) == pytest.approx(0.5, abs=0.05)
    assert np.isnan(compute_sufficiency(exact, classes, classes))  # No class spans two episodes.


def test_graphviz_escapes_labels():
    labels = SpaceLabels(('"]; injected [x="\\',), ("<b>&lt;", "\\N"))
    signals = SignalAlphabet(np.zeros(2), np.eye(2))
    controller = Controller(np.array([0]), np.array([[0, 0], [0, NO_EDGE]]), signals, 1, labels)
    graph = pygraphviz.AGraph(string=controller.graphviz())
    assert sorted(graph.nodes()) == ["0", "start"]
    assert graph.get_node(0).attr["label"] == '"]; injected [x="\\\\'
    assert graph.get_edge(0, 0).attr["label"] == "<b>&amp;lt;\\n\\\\N"


@pytest.mark.parametrize(
    ("spec", "message"), [("cart", "continuous actions"), ("gaussian", "over the limit of 1,024")]
)
def test_extraction_rejects_continuous_tasks(spec, message):
    with pytest.raises(PcmetaError, match=message):
        extract_machine(make_task(spec), PlantedAgent())
