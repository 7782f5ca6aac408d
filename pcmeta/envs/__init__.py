"""The built-in environments, the adapter for users' gymnax environments, and episode rollouts."""
