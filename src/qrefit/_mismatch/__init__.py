"""How far the rollout's policy is from the trainer's."""
