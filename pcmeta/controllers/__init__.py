"""Finite-state controllers: extraction from agents, exact evaluation, and minimal Bayes states."""
