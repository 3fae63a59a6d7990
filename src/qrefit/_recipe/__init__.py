"""What the user asked for, parsed and validated."""

from qrefit._recipe.patterns import Patterns
from qrefit._recipe.recipe import Recipe

__all__ = ["Patterns", "Recipe"]
