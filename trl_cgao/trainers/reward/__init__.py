"""Reward modelling with one head for each stakeholder."""
