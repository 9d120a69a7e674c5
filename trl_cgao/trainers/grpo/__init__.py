"""Group relative policy optimisation, and the rollouts that PPO shares with it."""
