"""Proximal policy optimisation with one critic for each stakeholder."""
