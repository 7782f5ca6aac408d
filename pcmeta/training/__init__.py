"""Training of learned agents: trainers, rollouts, losses, optimizers and the update loop."""
