"""What moves where: boxes of entries, and the rounds in which trainer ranks quantize them. Nothing here communicates."""
