"""The parts of the reward `math`: finding an unmarked answer, reading its notation and unit, and comparing values."""
