"""Training frameworks that find qrefit through their own plugin mechanisms."""
