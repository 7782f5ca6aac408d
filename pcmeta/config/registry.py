"""Import paths of the built-in cells and algorithms, whose names are needed without JAX."""

CELLS = {
    "rnn": "pcmeta.nn.cells.rnn.RNN",
    "gru": "pcmeta.nn.cells.gru.GRU",
    "lstm": "pcmeta.nn.cells.lstm.LSTM",
    "linear": "pcmeta.nn.cells.linear.LinearMemory",
    "attention": "pcmeta.nn.cells.attention.CausalAttention",
    "hybrid": "pcmeta.nn.cells.hybrid.Hybrid",
}
ALGORITHMS = {
    "a2c": "pcmeta.training.algorithms.a2c.A2C",
    "ppo": "pcmeta.training.algorithms.ppo.PPO",
}
OPTIMIZERS = ("adam", "soap", "muon")
