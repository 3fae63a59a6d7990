"""What moves where: boxes of entries, and the rounds in which trainer ranks quantize them. It does no I/O."""
